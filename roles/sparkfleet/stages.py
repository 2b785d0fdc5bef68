"""The roles that deploys share. Listed here, so that copies of deploys/ gain those of later versions."""

from sparkfleet import artifacts, checks, cuda, fabric, own, patches, preflight, sources, system

# From bare hosts to a release that has passed its early checks.
PROVISION = (
    preflight.hosts,
    system.base,
    cuda.driver,
    fabric.links,
    patches.series,
    preflight.package_sources,
    own.roles,
    sources.release,
    artifacts.model,
    checks.release,
)

# All that comes before a switch.
STAGE = (*PROVISION, artifacts.sync, preflight.capacity)
