"""Sizes, rates and times, as the operator reads them."""

import time
from collections import deque

from sparkfleet_runtime.node.gauge import duration
from sparkfleet_runtime.wording import amount

_WINDOW = 15  # seconds over which a rate is taken


def count_files(count: int) -> str:
    return f"{count} file{'s' * (count != 1)}"


class Meter:
    """Follows the bytes that each node still lacks. The one that will end last sets the rate and the time."""

    def __init__(self, lacking: dict[str, int]) -> None:
        self._totals = {node: size for node, size in lacking.items() if size}
        self._start = time.monotonic()
        # Times and bytes lacking, from a node's first byte on: it waits for those before it.
        self._marks: dict[str, deque[tuple[float, int]]] = {node: deque() for node in self._totals}

    def line(self, lacking: dict[str, int]) -> str | None:
        """None while no bytes flow."""
        elapsed = time.monotonic() - self._start
        rates = {node: rate for node in self._totals if (rate := self._rate(node, elapsed, lacking[node]))}
        if not rates:
            return None
        last = max(rates, key=lambda node: lacking[node] / rates[node])
        shares = ", ".join(f"{node} {1 - lacking[node] / size:.0%}" for node, size in self._totals.items())
        return f"{shares}; {amount(rates[last])}/s a node, {duration(lacking[last] / rates[last])} left"

    def _rate(self, node: str, now: float, lacking: int) -> float:
        """0 for a node that has not begun, has stalled or has ended."""
        if not 0 < lacking < self._totals[node]:
            return 0
        marks = self._marks[node]
        marks.append((now, lacking))
        # A wait before the bytes that flow now does not count.
        while len(marks) > 1 and (now - marks[0][0] > _WINDOW or marks[0][1] == marks[1][1]):
            marks.popleft()
        then, before = marks[0]
        return max(0, before - lacking) / (now - then) if now - then >= 1 else 0
