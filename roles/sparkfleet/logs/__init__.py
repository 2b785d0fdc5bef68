"""The logs of all ranks and watchdogs, and the last failure."""

from sparkfleet.logs.role import show

__all__ = ["show"]
