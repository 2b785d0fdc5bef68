"""What `patches.series` hands to `sources.release`."""

from collections.abc import Mapping
from dataclasses import dataclass

from sparkfleet.cluster.values import Value
from sparkfleet_runtime.node.builds.job import Edit


@dataclass(frozen=True)
class PlannedPatch:
    name: str
    source: str
    verdict: str
    reason: str
    diff: str  # empty unless it applies
    digest: str  # of the patch itself
    files: tuple[str, ...]  # that it changes


@dataclass(frozen=True)
class Patched(Value):
    patches: tuple[PlannedPatch, ...]
    edits: Mapping[str, list[Edit]]  # the series' net effect, by source
