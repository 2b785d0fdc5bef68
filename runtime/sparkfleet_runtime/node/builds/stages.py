"""How far a build's program is, by what it prints."""

import re
import time
from contextlib import suppress
from pathlib import Path

from sparkfleet_runtime.node.gauge import Tally, duration
from sparkfleet_runtime.wording import amount, some

# uv names only the packages of 1 MiB and more.
_DOWNLOADING = re.compile(r"Downloading (\S+).* \(([\d.]+)([KMG])iB\)")
_DOWNLOADED = re.compile(r" Download(?:ed|ing) (\S+)")
_SCALES = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class Stage:
    """One thread hands it the program's lines, and another asks for its text."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._start = time.monotonic()
        self._last_line = ""
        self._steps: Tally | None = None
        self._sizes: dict[str, int] = {}
        self._arrived: set[str] = set()

    def read(self, line: str) -> None:
        if download := _DOWNLOADING.match(line):
            self._sizes[download[1]] = int(float(download[2]) * _SCALES[download[3]])
        elif arrival := _DOWNLOADED.match(line):
            self._arrived.add(arrival[1])
        self._last_line = line.strip()[:80] or self._last_line

    def text(self) -> str:
        if self._steps and self._steps.done < self._steps.total:
            return self._steps.text()
        sizes = self._sizes.copy()
        if awaited := [name for name in sizes if name not in self._arrived]:
            return self._downloads(sizes, awaited)
        elapsed = duration(time.monotonic() - self._start)
        return f"{elapsed}; {self._last_line}" if self._last_line else elapsed

    def count(self, counter: str) -> None:
        """Takes one such as "12/340" or "5%"."""
        done, _, total = counter.removesuffix("%").partition("/")
        # A build may run ninja several times.
        if not self._steps or int(done) < self._steps.done:
            self._steps = Tally(0, "steps" if total else "percent", done=int(done))
        self._steps.total = int(total or 100)
        self._steps.done = int(done)

    def _downloads(self, sizes: dict[str, int], awaited: list[str]) -> str:
        """uv fetches many at once and tells only of those that end, so no time left can be told."""
        total = sum(sizes.values())
        done = total - sum(sizes[name] for name in awaited)
        parts = [f"{len(sizes) - len(awaited)} of {len(sizes)} downloads, {amount(done)} of {amount(total)}"]
        if written := self._written():
            parts.append(f"unpacking at {amount(written / (time.monotonic() - self._start))}/s")
        parts.append(f"awaiting {some(awaited, most=2)}")
        return "; ".join(parts)

    def _written(self) -> int:
        with suppress(OSError):
            if found := re.search(r"^wchar: (\d+)", Path(f"/proc/{self._pid}/io").read_text(), re.MULTILINE):
                return int(found[1])
        return 0
