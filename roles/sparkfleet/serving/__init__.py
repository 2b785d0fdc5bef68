"""Starting, switching and stopping the ranks together."""

from sparkfleet.serving.role import rollback, serve, stop, upgrade

__all__ = ["rollback", "serve", "stop", "upgrade"]
