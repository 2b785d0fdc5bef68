"""Sizes, rates and times, as the operator reads them."""

import time

_FIRST_LINE = 2  # seconds; later lines come ever more slowly
_LONGEST_PAUSE = 6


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
    """Follows the bytes that each node still lacks. The slowest node sets the time left."""

    def __init__(self, lacking: dict[str, int]) -> None:
        self._totals = {node: size for node, size in lacking.items() if size}
        self._start = time.monotonic()
        self._due: float = _FIRST_LINE

    def line(self, lacking: dict[str, int]) -> str | None:
        """None unless a line is due."""
        elapsed = time.monotonic() - self._start
        total = sum(self._totals.values())
        done = total - sum(lacking[node] for node in self._totals)
        if elapsed < self._due or done <= 0:
            return None
        self._due = elapsed + min(elapsed, _LONGEST_PAUSE)
        rate = max(size - lacking[node] for node, size in self._totals.items()) / elapsed
        shares = ", ".join(f"{node} {1 - lacking[node] / size:.0%}" for node, size in self._totals.items())
        return f"{shares}; {amount(rate)}/s a node, {duration(max(lacking.values()) / rate)} left"
