"""Stages a new release beside the one that serves, switches to it, and goes back if it fails."""

from sparkfleet import artifacts, checks, cuda, fabric, fusions, patches, preflight, serving, sources, system
from sparkfleet.release.apply import apply

apply(
    preflight.hosts,
    system.base,
    cuda.driver,
    fabric.links,
    patches.series,
    sources.release,
    checks.release,
    artifacts.sync,
    preflight.capacity,
    serving.upgrade,
    fusions.environment,
)
