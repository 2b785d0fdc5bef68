"""The network between the nodes."""

from sparkfleet.fabric.role import links

__all__ = ["links"]
