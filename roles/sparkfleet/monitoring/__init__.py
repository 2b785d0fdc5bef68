"""Prometheus metrics and the user's command. The serving role plans both, and neither restarts a rank."""

from sparkfleet.monitoring.planning import changes

__all__ = ["changes"]
