"""Running the planned checks: beside the serving model if there is room, and else in the switch."""

from collections.abc import Iterable

from sparkfleet.checks import wording
from sparkfleet.checks.trial import Trial
from sparkfleet.cluster.put_off import Hold
from sparkfleet.cluster.speedups import Failures
from sparkfleet_runtime.node.builds.stamps import CHECKS, ENGINE, FLAGS


class Runner:
    """Each step looks at the nodes again, since building may have taken hours."""

    def __init__(self, planned: Trial) -> None:
        self._planned = planned
        self._run = planned.run
        # With sparkfleet_speedups_retry a check is due even after it has passed.
        self._passed: set[str] = set()

    def perform(self, check: str) -> None:
        trial = self._look()
        nodes = trial.due(check)
        obstacles = trial.obstacles(check, nodes)
        if nodes and not obstacles:
            outcomes = trial.perform(check, nodes)
            obstacles = {
                node: found["text"] for node, found in outcomes.items() if found["state"] == "postponed"
            }
            if not obstacles:
                self._say(wording.results(check, outcomes))
        if obstacles:
            self._passed.discard(check)
        else:
            self._passed.add(check)
        for line in wording.postponements(check, obstacles):
            self._run.warn(line)

    def settle(self) -> Failures:
        trial = self._look()
        # A download may show that the model is not quite what its index suggested.
        if (trial.launch, trial.subject) != (self._planned.launch, self._planned.subject):
            self.perform(FLAGS)
            self.perform(ENGINE)
            trial = self._look()
        return trial.failures()

    def still_due(self) -> list[str]:
        trial = self._look()
        return [check for check in CHECKS if check not in self._passed and trial.foreseen(check)]

    def perform_held(self, hold: Hold) -> Failures:
        for check in self.still_due():
            trial = self._look(hold)
            if nodes := trial.due(check):
                self._say([f"Checking that {wording.claim(trial, check)}"])
                self._say(wording.results(check, trial.perform(check, nodes)))
        return self._look().failures()

    def _look(self, hold: Hold | None = None) -> Trial:
        return Trial(self._run, self._planned.cluster, hold)

    def _say(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._run.say(f"    {line}")
