"""Puts the artifact on every node. What is serving stays as it is; --dry shows the bytes to copy."""

from sparkfleet import artifacts, fabric, preflight, system
from sparkfleet.release.apply import apply

apply(preflight.hosts, system.base, fabric.links, artifacts.sync, preflight.capacity)
