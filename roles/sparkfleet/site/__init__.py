"""Inventory and stack, as validated and frozen settings."""
