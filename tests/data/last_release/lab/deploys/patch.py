"""Stages the patched release on every node. What is serving stays as it is; --dry shows the diffs."""

from sparkfleet import patches, preflight, sources, system
from sparkfleet.release.apply import apply

apply(system.base, patches.series, sources.release, preflight.capacity)
