"""Stages a new release beside the one that serves, switches to it, and goes back if it fails."""

from sparkfleet import fusions, serving
from sparkfleet.release.apply import apply
from sparkfleet.stages import STAGE

apply(*STAGE, serving.upgrade, fusions.environment)
