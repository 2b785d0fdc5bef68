"""Updating a node's packages and firmware."""
