"""Takes the hosts, bare or serving, to an endpoint that runs what the inventory describes."""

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
    serving.serve,
    fusions.environment,
)
