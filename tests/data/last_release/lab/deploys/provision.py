"""Prepares bare hosts: packages, CUDA, the fabric and the release. It needs no model and starts nothing."""

from sparkfleet import fusions, preflight
from sparkfleet.release.apply import apply
from sparkfleet.stages import PROVISION

apply(*PROVISION, preflight.capacity, fusions.environment)
