"""Artifacts on a node: what it holds, and how files reach it."""
