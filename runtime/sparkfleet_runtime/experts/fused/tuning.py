"""The gear that a node uses in each band, and the text that carries this from its check to its server."""

import os
from collections.abc import Mapping

from ...errors import InputError
from .plan import BANDS, Gear

VARIABLE = "SPARKFLEET_TUNING"

Tuning = tuple[Gear, ...]  # by band
# Every band's first gear, then its second, and so on.
EVERY: tuple[Tuning, ...] = tuple(zip(*(band.gears for band in BANDS), strict=True))
DEFAULT = EVERY[0]


def as_text(by_width: Mapping[int, Tuning]) -> str:
    """As in "1024:0,1,.../512:0,0,...". A lone tuning names no width, and holds for any."""
    texts = {width: _indices(tuning) for width, tuning in by_width.items()}
    if len(texts) == 1:
        return next(iter(texts.values()))
    return "/".join(f"{width}:{text}" for width, text in texts.items())


def from_environment(width: int) -> Tuning:
    """For experts of this width. One that the text leaves out gets the default."""
    if not (text := os.environ.get(VARIABLE, "").strip()):
        return DEFAULT
    try:
        if ":" not in text:
            return _gears(text)
        pairs = (part.split(":") for part in text.split("/"))
        return {int(named): _gears(indices) for named, indices in pairs}.get(width, DEFAULT)
    except (KeyError, ValueError):
        raise InputError(
            f"{VARIABLE} is {text!r}, which names no block shapes of this release. Unset it, or give it the "
            "tuning that `python -m sparkfleet_runtime.experts check --json` prints."
        ) from None


def _indices(tuning: Tuning) -> str:
    return ",".join(str(band.gears.index(gear)) for band, gear in zip(BANDS, tuning, strict=True))


def _gears(indices: str) -> Tuning:
    named = [{str(index): gear for index, gear in enumerate(band.gears)} for band in BANDS]
    return tuple(gears[word.strip()] for gears, word in zip(named, indices.split(","), strict=True))
