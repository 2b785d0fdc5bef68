"""Adds and withdraws API keys, and renews the TLS certificate. Nothing else changes, and nothing restarts."""

from sparkfleet import serving
from sparkfleet.release.apply import apply

apply(serving.access)
