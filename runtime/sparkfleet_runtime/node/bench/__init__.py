"""Measuring the endpoint on rank 0, and keeping the results."""
