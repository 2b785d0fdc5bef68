"""Returns to the previous release, artifact and settings. Nothing is downloaded or built."""

from sparkfleet import serving
from sparkfleet.release.apply import apply

apply(serving.rollback)
