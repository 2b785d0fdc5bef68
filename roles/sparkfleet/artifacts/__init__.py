"""The model and its drafter: choosing them, and putting them on every node."""

from sparkfleet.artifacts.choice import model
from sparkfleet.artifacts.role import sync

__all__ = ["model", "sync"]
