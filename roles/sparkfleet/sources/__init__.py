"""Releases: a stack's locked packages and patched sources, built on the nodes."""

from sparkfleet.sources.role import release

__all__ = ["release"]
