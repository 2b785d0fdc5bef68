"""How far a long step is. The controller redraws a gauge on a terminal, and thins it out in a log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sparkfleet_runtime.node.process import progress
from sparkfleet_runtime.wording import amount

END = "\r"  # It marks a line of progress as a gauge, which reads "what is being done: how far it is".
_SECONDS = 1


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


class Tally:
    """The bytes, or other units, that are done of a total. Bytes may have a total of 0, for unknown."""

    def __init__(self, total: int, unit: str | None = None, done: int = 0) -> None:
        self.total = total
        self.done = done
        self._unit = unit
        self._first = done  # What an earlier run left says nothing of the rate.
        self._start = time.monotonic()
        self._adding = threading.Lock()

    def add(self, count: int) -> None:
        with self._adding:
            self.done += count

    def at(self, done: int) -> str:
        self.done = done
        return self.text()

    def text(self) -> str:
        done = min(self.done, self.total)
        if not self.total:
            return f"{amount(self.done)} so far"
        if self._unit:
            parts = [f"{done:,} of {self.total:,} {self._unit}"]
        else:
            parts = [f"{amount(done)} of {amount(self.total)}"]
        elapsed = time.monotonic() - self._start
        if self._first < done < self.total and elapsed > 0:
            rate = (done - self._first) / elapsed
            if not self._unit:
                parts.append(f"{amount(rate)}/s")
            parts.append(f"about {duration((self.total - done) / rate)} left")
        return ", ".join(parts)


@contextmanager
def showing(doing: str, look: Callable[[], str]) -> Iterator[None]:
    """Sends what `look` says each second, from another thread. A quick step sends nothing."""
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(_SECONDS):
            progress(f"{doing}: {look()}{END}")

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        ended.set()
        reporter.join()
