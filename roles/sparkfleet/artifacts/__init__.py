"""Model artifacts: checking them, making tiny ones, and putting them on every node."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparkfleet.artifacts.role import sync

__all__ = ["sync"]


def __getattr__(name: str) -> object:
    """The role is imported on first use: `sparkfleet artifact` should not wait for SSH libraries."""
    if name != "sync":
        raise AttributeError(name)
    from sparkfleet.artifacts.role import sync

    return sync
