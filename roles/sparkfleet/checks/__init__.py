"""Fail early: a release is tried on the nodes before the artifact is copied or anything is switched."""

from sparkfleet.checks.role import release

__all__ = ["release"]
