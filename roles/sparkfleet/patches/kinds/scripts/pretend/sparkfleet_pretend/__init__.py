"""Runs inside a script's processes, and makes them see a container. It uses the standard library alone.

Nothing here confines a script. It only leads the script to its copy, and notes what the verdict needs.
"""
