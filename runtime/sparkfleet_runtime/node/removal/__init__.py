"""Taking all that sparkfleet put on this node away again. Each step can be killed, and run again."""
