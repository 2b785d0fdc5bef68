"""What every node needs before anything else: packages, the service user and the agent."""

from sparkfleet.system.role import base

__all__ = ["base"]
