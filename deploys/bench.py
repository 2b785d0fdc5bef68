"""Measures the endpoint with vLLM's serving benchmark, and compares it with what served before."""

from sparkfleet import bench
from sparkfleet.release.apply import apply

apply(bench.measure, read_only=True)
