"""The metrics that a node offers, and what a deploy puts there for them and for the user's command."""
