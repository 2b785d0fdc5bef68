"""Whether the engine makes progress. /health cannot say: it stays 200 with a rank dead."""

from contextlib import suppress

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import api
from sparkfleet_runtime.node.state import Launch, Policy

LOOKS = 10  # within one hang_timeout


class Pulse:
    """Warms the engine up and then notes each sign of life, until it is ended."""

    def __init__(self, machine: Machine, launch: Launch, policy: Policy, warm: bool) -> None:
        self.machine, self.layout = machine, machine.layout
        self.launch, self.policy, self.warm = launch, policy, warm
        self.last = self.machine.clock.monotonic()
        self.error = "no answer"
        self.ended = self._probing = False
        machine.spawn(self._run)

    def _wait(self, seconds: float) -> bool:
        self.machine.clock.sleep(seconds)
        return self.ended

    def _run(self) -> None:
        while not self.warm and not self._wait(0.5):
            try:
                self.machine.engine.warm_up(self.layout, self.launch, self.policy["start_timeout"])
                self.last, self.warm = self.machine.clock.monotonic(), True
            except SparkfleetError as error:
                self.error = str(error)
        marks = None
        while not self._wait(interval := self.policy["hang_timeout"] / LOOKS):
            before = marks
            with suppress(SparkfleetError):
                marks = self.machine.engine.progress_marks(self.layout, self.launch, interval)
            # Under load a probe may queue for long, but then the counters move.
            if (before and marks != before) or self._draining():
                self.last = self.machine.clock.monotonic()
            elif not self._probing:
                self._probing = True
                self.machine.spawn(self._probe)

    def _probe(self) -> None:
        self.error = "no answer"
        try:
            self.machine.engine.complete(self.layout, self.launch, self.policy["start_timeout"])
            self.last = self.machine.clock.monotonic()
        except SparkfleetError as error:
            self.error = str(error)
        self._probing = False

    def _draining(self) -> bool:
        """Probes are turned away then, like any request."""
        touched = self.machine.disk.version(api.DRAIN_FILE)
        return touched is not None and self.machine.clock.time() - touched / 1e9 < self.policy["hang_timeout"]
