"""Planning a series of patches against a tree. Nothing here writes to it."""
