"""Operators' Python and shell scripts as patches."""
