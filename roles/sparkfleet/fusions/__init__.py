"""FlagGems' ARM fusions, in an environment of their own on each node."""

from sparkfleet.fusions.role import environment

__all__ = ["environment"]
