from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from sparkfleet.site.settings.fields import Section, Text, lower
from sparkfleet.site.settings.model import Revision, source

_DRAFTER_WORDS = {
    "auto": "auto",
    **dict.fromkeys(("mtp", "true", "yes", "on"), "mtp"),
    **dict.fromkeys(("none", "false", "no", "off"), "none"),
}


def _spelled_out(value: object) -> object:
    """YAML reads `off` and `no` as false, and `on` and `yes` as true."""
    return str(value) if isinstance(value, bool) else value


def _drafter(text: str) -> str:
    return _DRAFTER_WORDS.get(text.lower()) or source(text, "sparkfleet_drafter_revision")


def _bits(value: object) -> object:
    """An INI inventory, or quotes, make text of a number."""
    word = lower(value)
    return int(word) if isinstance(word, str) and word in ("8", "16") else word


class SpeedSettings(Section):
    """The fast launch"""

    drafter: Annotated[Text, BeforeValidator(_spelled_out), AfterValidator(_drafter)] = "auto"
    """What drafts tokens: `mtp` for the model's own MTP layer, `none`, or another model, named as in
    `sparkfleet_model`. `auto` is `mtp` for GLM-5.3-Flash with EXL3 experts on a GPU, and else `none`."""

    drafter_revision: Revision | None = None
    """The branch, tag or commit of an `hf://` drafter, in quotes. By default `main`."""

    dense_bits: Annotated[Literal["auto", 8, 16], BeforeValidator(_bits)] = "auto"
    """`8` quantises the dense weights, the head and the drafter while loading, and `16` serves them as
    stored. `auto` is `8` for GLM-5.3-Flash with EXL3 experts on a GPU, and else `16`."""

    speedups_retry: bool = False
    """Try again [what the check `engine` left out](operations.md#the-fast-launch). For one run:
    `--data sparkfleet_speedups_retry=true`."""

    @property
    def drafter_source(self) -> str | None:
        """Where another model that drafts comes from, if one is named."""
        return None if self.drafter in _DRAFTER_WORDS else self.drafter
