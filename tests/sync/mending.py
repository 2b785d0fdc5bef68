"""A role that only mends an artifact, as a rollback does first."""

from functools import cache

from sparkfleet.artifacts.mending import mend
from sparkfleet.release.plan import role


@cache  # pyinfra runs a deploy once for each host, and all must name the same role.
def mending(id, addresses):
    return role("Mend")(lambda run: mend(run, run.clusters[0], [id], addresses))
