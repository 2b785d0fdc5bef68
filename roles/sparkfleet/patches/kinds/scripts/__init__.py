"""Operators' Python scripts as patches."""
