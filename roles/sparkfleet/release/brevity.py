"""Keeps a run that changes nothing within 30 lines, however many hosts and clusters it has."""

from collections.abc import Sequence

from sparkfleet import console

# With pyinfra's first two lines, "No changes." and the blank ones, these leave a little to spare.
PROFILE_LINES = 2
NOTE_LINES = 10
CONCLUSION_LINES = 11


def fits(texts: Sequence[str], most: int) -> bool:
    return console.is_verbose() or sum(text.count("\n") + 1 for text in texts) <= most


def first(lines: Sequence[str], most: int) -> list[str]:
    """At most that many lines, the last of which says how many are missing."""
    if fits(lines, most):
        return list(lines)
    return [*lines[: most - 1], f"And {len(lines) - most + 1} more. -v shows all."]


def conclusions(texts: Sequence[str]) -> list[str]:
    # Each is printed after a blank line.
    if fits(texts, CONCLUSION_LINES - len(texts)):
        return list(texts)
    return ["\n".join(first([_headline(text) for text in texts], CONCLUSION_LINES - 1))]


def _headline(text: str) -> str:
    """The line that names an endpoint, if one does."""
    lines = text.strip().split("\n")
    return next((line for line in lines if "://" in line), lines[0])
