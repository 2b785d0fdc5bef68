"""Building a release, or any other environment, on nodes."""
