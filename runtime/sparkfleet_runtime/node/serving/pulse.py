"""Rank 0's constant watch on whether the engine makes progress."""

from contextlib import suppress

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import drain
from sparkfleet_runtime.node.state import Launch, Policy

LOOKS = 10  # within one hang_timeout
_KNOCK_SECONDS = 0.25  # between tries at an engine that is still starting


class Pulse:
    """Warms the engine up and then notes each sign of life, until it is ended."""

    def __init__(self, machine: Machine, launch: Launch, policy: Policy, is_warm: bool) -> None:
        self.policy = policy
        self.is_warm = is_warm
        self.is_ended = False
        self.error = "no answer"
        self._machine = machine
        self._launch = launch
        self._last_sign = machine.clock.monotonic()
        self._is_probing = False
        machine.spawn(self._run)

    def silent_seconds(self) -> float:
        return self._machine.clock.monotonic() - self._last_sign

    def _run(self) -> None:
        while not self.is_warm and self._wait(_KNOCK_SECONDS):
            self._warm_up()
        marks = None
        while self._wait(self.policy["hang_timeout"] / LOOKS):
            before = marks
            with suppress(SparkfleetError):
                # A busy server is slow even with its counters.
                timeout = self.policy["hang_timeout"] / 2
                marks = self._machine.engine.progress_marks(self._machine.layout, self._launch, timeout)
            # Under load a probe may queue for long, and during a drain it is turned away.
            if (before and marks != before) or drain.is_draining(self._machine):
                self._note_life()
            elif not self._is_probing:
                self._is_probing = True
                self._machine.spawn(self._probe)

    def _wait(self, seconds: float) -> bool:
        """Returns whether to go on."""
        self._machine.clock.sleep(seconds)
        return not self.is_ended

    def _warm_up(self) -> None:
        try:
            self._machine.engine.warm_up(self._machine.layout, self._launch, self.policy["start_timeout"])
        except SparkfleetError as error:
            self.error = str(error)
            return
        self._note_life()
        self.is_warm = True

    def _probe(self) -> None:
        self.error = "no answer"
        try:
            self._machine.engine.complete(self._machine.layout, self._launch, self.policy["start_timeout"])
            self._note_life()
        except SparkfleetError as error:
            self.error = str(error)
        self._is_probing = False

    def _note_life(self) -> None:
        self._last_sign = self._machine.clock.monotonic()
