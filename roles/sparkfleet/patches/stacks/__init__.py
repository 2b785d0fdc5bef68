"""A stack's patches: planning them against its pins, checking the stack, and bumping the pins."""
