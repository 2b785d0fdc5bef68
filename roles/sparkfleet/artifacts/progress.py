"""Sizes, rates and times, as the operator reads them."""

import time
from collections import deque

_FIRST_LINE = 2  # seconds; later lines come ever more slowly
_LONGEST_PAUSE = 6
_REMEMBERED = 2  # lines; the rate is that since the oldest


def amount(size: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def count_files(count: int) -> str:
    return f"{count} file{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


class Meter:
    """Follows the bytes that each node still lacks. The one that will end last gives the rate and the time."""

    def __init__(self, lacking: dict[str, int]) -> None:
        self._totals = {node: size for node, size in lacking.items() if size}
        self._start = time.monotonic()
        self._due: float = _FIRST_LINE
        self._marks = deque([(0.0, lacking)], maxlen=_REMEMBERED)

    def line(self, lacking: dict[str, int]) -> str | None:
        """None unless a line is due."""
        elapsed = time.monotonic() - self._start
        then, before = self._marks[0]
        moving = [node for node in self._totals if 0 < lacking[node] < before[node]]
        if elapsed < self._due or not moving:
            return None
        self._due = elapsed + min(elapsed, _LONGEST_PAUSE)
        self._marks.append((elapsed, lacking))
        rates = {node: (before[node] - lacking[node]) / (elapsed - then) for node in moving}
        last = max(moving, key=lambda node: lacking[node] / rates[node])
        shares = ", ".join(f"{node} {1 - lacking[node] / size:.0%}" for node, size in self._totals.items())
        return f"{shares}; {amount(rates[last])}/s a node, {duration(lacking[last] / rates[last])} left"
