"""Starting, switching and stopping the ranks together."""

from sparkfleet.serving.admission import access
from sparkfleet.serving.role import forget, restart, rollback, serve, stop, upgrade

__all__ = ["access", "forget", "restart", "rollback", "serve", "stop", "upgrade"]
