"""The gear that a node uses in each band, and the text that carries this from its check to its server."""

import os

from ...errors import InputError
from .plan import BANDS, Gear

VARIABLE = "SPARKFLEET_TUNING"

Tuning = tuple[Gear, ...]  # by band
# Every band's first gear, then its second, and so on.
EVERY: tuple[Tuning, ...] = tuple(zip(*(band.gears for band in BANDS), strict=True))
DEFAULT = EVERY[0]


def as_text(tuning: Tuning) -> str:
    return ",".join(str(band.gears.index(gear)) for band, gear in zip(BANDS, tuning, strict=True))


def from_environment() -> Tuning:
    if not (text := os.environ.get(VARIABLE, "").strip()):
        return DEFAULT
    named = [{str(index): gear for index, gear in enumerate(band.gears)} for band in BANDS]
    try:
        return tuple(gears[word.strip()] for gears, word in zip(named, text.split(","), strict=True))
    except (KeyError, ValueError):
        raise InputError(
            f"{VARIABLE} is {text!r}, which names no block shapes of this release. Unset it, or give it the "
            "tuning that `python -m sparkfleet_runtime.experts check --json` prints."
        ) from None
