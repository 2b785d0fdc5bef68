"""Prepares bare hosts: packages, CUDA, the fabric and the release. It needs no model and starts nothing."""

from sparkfleet import checks, cuda, fabric, fusions, patches, preflight, sources, system
from sparkfleet.release.apply import apply

apply(
    preflight.hosts,
    system.base,
    cuda.driver,
    fabric.links,
    patches.series,
    sources.release,
    checks.release,
    preflight.capacity,
    fusions.environment,
)
