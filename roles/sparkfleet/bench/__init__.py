"""The endpoint's speed, against its memory's ceiling and against what served before."""

from sparkfleet.bench.role import measure

__all__ = ["measure"]
