"""A line of any node's log."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from sparkfleet_runtime.node.logs.journal import Unit

SYSTEMD = 1


@dataclass(frozen=True, eq=False)
class Line:
    time: float  # by the controller's clock
    cluster: str
    host: str
    unit: Unit
    text: str
    pid: int = 0
    boot: str = ""
    cursor: str | None = None


def merged(logs: Iterable[Iterable[Line]]) -> list[Line]:
    """By time, but each log keeps its own order whatever its clock did."""
    return list(heapq.merge(*logs, key=lambda line: line.time))
