"""Prints new lines as they come. Each node is asked in turns, so nothing runs there in between."""

import re
import time
from collections import deque
from collections.abc import Sequence
from typing import NoReturn

import gevent

from sparkfleet.logs import output, recent
from sparkfleet.logs.lines import Line, merged
from sparkfleet.logs.reading import cause_of
from sparkfleet.logs.source import Source
from sparkfleet_runtime.errors import SparkfleetError

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 2
_PATIENCE_SECONDS = 3  # for which lines wait for a slow node, whose own may be earlier
_CLOCK_SECONDS = 60  # between comparisons of the clocks, which drift
_MOST_WAITING = 20_000
# More attempts would fail too, and might lock the account.
_REFUSED = re.compile(r"Permission denied|authentication failures|password|Host key verification|HOST IDENT")


class Follower:
    """Collects one node's lines, through reboots too."""

    def __init__(self, source: Source, amount: recent.Amount, trouble: str | None) -> None:
        self.complete_until = 0.0
        self.trouble = trouble
        self._source = source
        self._amount = amount
        self._waiting: deque[tuple[float, Line]] = deque()
        self._compared_at = time.time()

    def run(self) -> None:
        while not (self.trouble and _REFUSED.search(self.trouble)):
            try:
                self._collect()
            except SparkfleetError as error:
                if not self.trouble:
                    output.warn(f"{cause_of(error)}. It is followed again when it answers.")
                self.trouble = str(error)
            gevent.sleep(_RETRY_SECONDS if self.trouble else _POLL_SECONDS)
        output.warn(f"{self.trouble} So this host is not tried again.")

    def take(self, until: float) -> list[Line]:
        lines = []
        while self._waiting and self._waiting[0][0] <= until:
            lines.append(self._waiting.popleft()[1])
        return lines

    def _collect(self) -> None:
        source, asked = self._source, time.time()
        if self.trouble:
            source.node.open()
        if self.trouble or asked - self._compared_at > _CLOCK_SECONDS:
            source.compare_clocks()
            self._compared_at = asked
        if not source.position:
            lines, warnings = recent.read(source, self._amount)
            self._keep(lines)
            for warning in warnings:
                output.warn(warning)
        has_more = True
        while has_more and len(self._waiting) < _MOST_WAITING:
            lines, has_more = source.advance()
            self._keep(lines)
        self.complete_until = asked
        if self.trouble:
            output.note(f"{source.node.name} answers again.")
            self.trouble = None

    def _keep(self, lines: Sequence[Line]) -> None:
        # A line of an earlier boot may be dated in the future, and must not hold up the rest.
        now = time.time()
        self._waiting.extend((min(line.time, now), line) for line in lines)


def follow(followers: Sequence[Follower], out: output.Output) -> NoReturn:
    jobs = [gevent.spawn(follower.run) for follower in followers]
    try:
        while not all(job.ready() for job in jobs):
            gevent.sleep(_POLL_SECONDS / 2)
            for job in jobs:
                if job.exception:
                    raise job.exception
            until = _horizon(followers)
            out.lines(merged([follower.take(until) for follower in followers]))
    finally:
        gevent.killall(jobs)
    raise SparkfleetError("No host is left to follow.")


def _horizon(followers: Sequence[Follower]) -> float:
    """The time up to which all lines are here."""
    now = time.time()
    complete = [follower.complete_until for follower in followers if not follower.trouble]
    return max(min(complete, default=now), now - _PATIENCE_SECONDS)
