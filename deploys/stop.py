"""Stops all ranks. They stay stopped, through reboots too, until serve.py is run."""

from sparkfleet import serving
from sparkfleet.release.apply import apply

apply(serving.stop)
