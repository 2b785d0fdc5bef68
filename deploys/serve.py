"""Takes the hosts, bare or serving, to an endpoint that runs what the inventory describes."""

from sparkfleet import artifacts, fabric, patches, serving, sources, system
from sparkfleet.release.apply import apply

apply(
    system.base,
    fabric.links,
    patches.series,
    sources.release,
    artifacts.sync,
    serving.serve,
)
