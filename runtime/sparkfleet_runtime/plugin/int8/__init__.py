"""Weights as int8 in groups of 64, in the layout of vLLM's Marlin kernel."""
