"""Prints the fleet's health and its drift from the inventory, and exits 1 on either. Changes nothing."""

from sparkfleet import (
    artifacts,
    checks,
    cuda,
    fabric,
    fusions,
    patches,
    preflight,
    serving,
    sources,
    status,
    system,
)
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
    serving.serve,
    fusions.environment,
    status.report,
    read_only=True,
)
