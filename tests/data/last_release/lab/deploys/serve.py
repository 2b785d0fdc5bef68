"""Takes the hosts, bare or serving, to an endpoint that runs what the inventory describes."""

from sparkfleet import fusions, serving
from sparkfleet.release.apply import apply
from sparkfleet.stages import STAGE

apply(*STAGE, serving.serve, fusions.environment)
