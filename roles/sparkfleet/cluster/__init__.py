"""What roles hand to each other: the cluster, its launch, and what was observed of it."""
