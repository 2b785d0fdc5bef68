"""A deploy: provision.py, without the release."""

from sparkfleet import cuda, fabric, preflight, system
from sparkfleet.release.apply import apply

apply(preflight.hosts, system.base, cuda.driver, fabric.links, preflight.capacity)
