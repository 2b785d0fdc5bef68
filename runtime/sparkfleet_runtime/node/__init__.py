"""The node agent. Runs on the system Python, outside any release: standard library only."""
