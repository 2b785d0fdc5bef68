"""Patching a tree on this machine, with a journal that makes every step reversible."""
