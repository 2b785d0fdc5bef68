"""A node as the controller sees it: typed calls, over a channel that OpenSSH carries."""
