"""Reads the journal for logs.py."""
