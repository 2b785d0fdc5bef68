"""The driver, the toolkit and what they need of the system."""
