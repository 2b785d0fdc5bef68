"""Checks that have no room beside the serving model. A switch runs them between its drain and its start."""

from collections.abc import Callable
from dataclasses import dataclass

from sparkfleet.cluster.speedups import Failures
from sparkfleet.cluster.values import Value


@dataclass(frozen=True)
class Hold:
    """A trial whose ranks do not start yet. Unless it is renewed, the nodes undo it."""

    token: str
    renew: Callable[[], None]  # raises if the trial has ended


@dataclass(frozen=True)
class PutOff(Value):
    """What the role `checks.release` hands to the switch."""

    planned: list[str]  # by name
    # These two are for use once the earlier roles' changes are made.
    still_due: Callable[[], list[str]]
    perform: Callable[[Hold], Failures]  # raises if a check fails
