"""Bringing a change to the fleet: what a role is, and how pyinfra plans and runs roles."""
