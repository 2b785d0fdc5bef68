"""Running this node's rank: its launch, its watchdog, and what the controller asks about them."""
