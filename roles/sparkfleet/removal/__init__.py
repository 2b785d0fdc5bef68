"""Takes sparkfleet off the hosts, and gives back what it replaced."""

from sparkfleet.removal.role import remove

__all__ = ["remove"]
