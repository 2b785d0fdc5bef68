"""The fleet's health, and its drift from the inventory."""

from sparkfleet.status.role import report

__all__ = ["report"]
