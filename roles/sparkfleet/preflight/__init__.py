"""Checks that stop a deploy before it changes anything."""

from sparkfleet.preflight.role import capacity, hosts

__all__ = ["capacity", "hosts"]
