"""A source's patches as commits in a git tree: `opening.py` makes the tree, and `saving.py` reads it back."""
