"""Whether the engine makes progress. /health cannot say: it stays 200 with a rank dead."""

import threading
import time
from contextlib import suppress

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import api
from sparkfleet_runtime.node.state import Launch, Policy

LOOKS = 10  # within one hang_timeout


class Pulse:
    """Warms the engine up and then notes each sign of life, until it is ended."""

    def __init__(self, layout: Layout, launch: Launch, policy: Policy, warm: bool) -> None:
        self.layout, self.launch, self.policy, self.warm = layout, launch, policy, warm
        self.last = time.monotonic()
        self.error = "no answer"
        self.ended = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while not self.warm and not self.ended.wait(0.5):
            try:
                api.warm_up(self.layout, self.launch, self.policy["start_timeout"])
                self.last, self.warm = time.monotonic(), True
            except SparkfleetError as error:
                self.error = str(error)
        marks, probe = None, threading.Thread()
        while not self.ended.wait(interval := self.policy["hang_timeout"] / LOOKS):
            before = marks
            with suppress(SparkfleetError):
                marks = api.progress_marks(self.layout, self.launch, interval)
            # Under load a probe may queue for long, but then the counters move.
            if (before and marks != before) or self._draining():
                self.last = time.monotonic()
            elif not probe.is_alive():
                probe = threading.Thread(target=self._probe, daemon=True)
                probe.start()

    def _probe(self) -> None:
        self.error = "no answer"
        try:
            api.complete(self.layout, self.launch, self.policy["start_timeout"])
            self.last = time.monotonic()
        except SparkfleetError as error:
            self.error = str(error)

    def _draining(self) -> bool:
        """Probes are turned away then, like any request."""
        with suppress(FileNotFoundError):
            return time.time() - api.DRAIN_FILE.stat().st_mtime < self.policy["hang_timeout"]
        return False
