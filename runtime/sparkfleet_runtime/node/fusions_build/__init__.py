"""Building the fusions' environment in a unit of its own, which needs neither the controller nor the lock."""
