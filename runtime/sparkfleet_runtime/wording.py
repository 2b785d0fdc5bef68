"""Pieces of messages that the controller, the agent and the plugin share."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Member = TypeVar("Member")

_UNITS = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))


def some(names: Iterable[str], most: int = 6) -> str:
    """The first few, as in "a, b, c and 4 more"."""
    listed = list(names)
    shown = ", ".join(listed[:most])
    if len(listed) <= most:
        return shown
    return f"{shown} and {len(listed) - most} more"


def either(choices: Iterable[object]) -> str:
    """As in "1, 2 or 4"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def amount(size: float) -> str:
    """A number of bytes in the largest unit that it fills, as in "1.5 GiB"."""
    for unit, scale in _UNITS:
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def grouped(pairs: Iterable[tuple[Member, Key]]) -> dict[Key, list[Member]]:
    """The members that share each key, in order, so that one line can speak for several hosts."""
    groups: dict[Key, list[Member]] = {}
    for member, key in pairs:
        groups.setdefault(key, []).append(member)
    return groups
