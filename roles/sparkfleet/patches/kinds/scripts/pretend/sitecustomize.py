"""Loaded by a patch script's Python, and by any Python that it starts: makes them see the target."""

from importlib import import_module

import_module("sparkfleet_pretend.python").pretend()
