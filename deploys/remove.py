"""Stops serving, and takes sparkfleet off the hosts. Models stay, unless sparkfleet_remove_models is set."""

from sparkfleet import removal
from sparkfleet.release.apply import apply

apply(removal.remove)
