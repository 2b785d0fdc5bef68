"""Plain pyinfra operations, which need no cluster, no stack and nothing of sparkfleet on the host."""
