"""Model artifacts: checking them, making tiny ones, and putting them on every node."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparkfleet.artifacts.choice import model
    from sparkfleet.artifacts.role import sync

__all__ = ["model", "sync"]

_MODULES = {"model": "choice", "sync": "role"}


def __getattr__(name: str) -> object:
    """A role is imported on first use: `sparkfleet artifact` should not wait for SSH libraries."""
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
