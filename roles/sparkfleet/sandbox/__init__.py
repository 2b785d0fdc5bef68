"""Practice hosts on this machine, each with its own root, network, systemd, sshd and apt."""
