"""Reads and writes a patched tree on the machine that holds it.

The patch operation sends this to hosts that sparkfleet has not set up, so it keeps to Python 3.8.
"""
