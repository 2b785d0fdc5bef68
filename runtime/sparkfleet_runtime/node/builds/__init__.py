"""Building a Python environment on a node: a release, or any other that a role wants.

Everything shared between builds lies under `ROOT/builds`, which only root may write: uv and its cache,
the Pythons that uv fetched, and the store of uploaded and compiled files.
"""
