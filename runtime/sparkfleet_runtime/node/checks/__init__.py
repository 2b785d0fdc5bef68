"""Trying a release before it serves. `unit` starts a `worker` as the service would be, `stamps` remembers."""
