"""Artifacts on a node: what it holds, and how files reach it."""

from sparkfleet_runtime.node.artifacts.store import drop_page_cache, inspect, prune, verify

__all__ = ["drop_page_cache", "inspect", "prune", "verify"]
