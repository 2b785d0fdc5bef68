"""Questions whose answers are known. A model can start cleanly, report health, and write fluent nonsense."""
