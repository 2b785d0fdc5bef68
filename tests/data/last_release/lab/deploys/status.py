"""Prints the fleet's health and its drift from the inventory, and exits 1 on either. Changes nothing."""

from sparkfleet import artifacts, fusions, serving, status
from sparkfleet.release.apply import apply
from sparkfleet.stages import PROVISION

apply(*PROVISION, artifacts.sync, serving.serve, fusions.environment, status.report, read_only=True)
