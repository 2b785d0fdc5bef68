"""The machine beneath a release: its accounts, packages, ports and GPU."""
