"""Patches: planned against a tree, shown as diffs, applied whole or not at all."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparkfleet.patches.role import series

__all__ = ["series"]


def __getattr__(name: str) -> object:
    # On use, so that `sparkfleet patch` does not wait for what a deploy needs.
    if name != "series":
        raise AttributeError(name)
    from sparkfleet.patches.role import series

    return series
