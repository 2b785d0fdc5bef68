"""The roles in a lab's `roles/` folder, and what they are written with."""

from sparkfleet.own.role import roles

__all__ = ["roles"]
