"""The network between the nodes."""
