"""Pieces of error messages."""

from collections.abc import Iterable
from difflib import get_close_matches

PREFIX = "sparkfleet_"  # of every setting, in an inventory


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(word.lower(), sorted(known), n=1, cutoff=cutoff)), None)
