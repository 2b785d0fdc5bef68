"""Rank 0's decisions for the cluster: when all four may start, and when they must start again."""

from typing import Any, NamedTuple

from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import report
from sparkfleet_runtime.node.serving.pulse import LOOKS, Pulse
from sparkfleet_runtime.node.serving.report import Report
from sparkfleet_runtime.node.state import Deployment, Policy

# After this many times hang_timeout of good service, earlier failures are forgotten.
_STABLE = 5


def is_compiling(machine: Machine) -> bool:
    """A compiler runs, or one inside the engine, as Triton's is, has just written to a cache."""
    since = machine.clock.time() - 10
    return machine.rank.activity()["compiler"] or any(
        t > since for t in machine.rank.cache_times(machine.layout)
    )


class Failure(NamedTuple):
    reason: str
    ranks: list[int]
    counts: bool = True  # towards giving up; a reboot or a pulled cable is not the engine's fault


class Head:
    def __init__(self, machine: Machine, deployment: Deployment) -> None:
        self.machine, self.deployment = machine, deployment
        self._heard = [self.machine.clock.monotonic()] * len(deployment["addresses"])
        self._compiled = 0.0
        self._pulse: Pulse | None = None

    def decide(self, own: Report, policy: Policy, on_trial: bool) -> None:
        """Updates `own`, whose `tickets` then tell every node whether to run."""
        if own.phase == "down":
            return
        reports = [own, *(fields and report.parse(fields) for fields in self._ask("/report"))]
        now = self.machine.clock.monotonic()
        self._heard = [now if seen else before for seen, before in zip(reports, self._heard, strict=True)]
        if own.phase == "waiting":
            self._gather(own, reports)
        elif failure := self._lost_rank(own, reports, policy) or self._stall(own, policy):
            self._fail(own, failure, policy, on_trial)

    def close(self) -> None:
        if self._pulse:
            self._pulse.ended = True
        self._pulse = None

    def _ask(self, path: str) -> list[Any]:
        port = self.deployment["watch_port"]
        return self.machine.network.ask(self.deployment["addresses"][1:], port, path)

    def _gather(self, own: Report, reports: list[Report | None]) -> None:
        for number, seen in enumerate(reports):
            if not seen:
                where = f"{self.deployment['addresses'][number]}:{self.deployment['watch_port']}"
                own.waiting_for = f"rank {number}, whose watchdog does not answer at {where}"
            elif seen.token != own.token:
                own.waiting_for = f"rank {number}, which is stopped or set to another deployment"
            elif seen.pid is not None:
                own.waiting_for = f"rank {number} to stop"
            else:
                continue
            return
        own.phase, own.waiting_for = "starting", None
        own.tickets = [seen.ticket for seen in reports if seen]

    def _lost_rank(self, own: Report, reports: list[Report | None], policy: Policy) -> Failure | None:
        for number, seen in enumerate(reports):
            if seen and seen.ticket != own.tickets[number]:
                return Failure(f"rank {number} was stopped, or its node rebooted", [number], counts=False)
            if not seen and self.machine.clock.monotonic() - self._heard[number] > policy["hang_timeout"] / 2:
                return Failure(f"the node of rank {number} stopped answering", [number], counts=False)
        ended = {number: seen.trouble for number, seen in enumerate(reports) if seen and seen.trouble}
        return Failure("; ".join(f"rank {n} {how}" for n, how in ended.items()), [*ended]) if ended else None

    def _stall(self, own: Report, policy: Policy) -> Failure | None:
        pulse = self._pulse = self._pulse or Pulse(
            self.machine, self.deployment, policy, own.phase == "serving"
        )
        pulse.policy = policy
        silent = self.machine.clock.monotonic() - pulse.last
        if pulse.warm and own.phase == "starting":
            own.phase, own.serving_since = "serving", self.machine.clock.time()
        if silent > policy["start_timeout"]:
            return Failure(f"no completion within sparkfleet_start_timeout ({pulse.error})", [0])
        # Two looks short of the limit: one to see the last sign of life, and one to spare.
        patience = policy["hang_timeout"] * (LOOKS - 2) / LOOKS
        if not pulse.warm or silent < patience / 2:
            return None
        if is_compiling(self.machine) or any(self._ask("/compiling")):
            self._compiled = self.machine.clock.monotonic()
        if min(silent, self.machine.clock.monotonic() - self._compiled) < patience:
            return None
        return Failure(f"the engine hung: no token for {silent:.0f} s ({pulse.error})", [0])

    def _fail(self, own: Report, failure: Failure, policy: Policy, on_trial: bool) -> None:
        self.close()
        if (
            own.serving_since
            and self.machine.clock.time() - own.serving_since > _STABLE * policy["hang_timeout"]
        ):
            own.failures = 0
        own.failures += failure.counts
        own.reason, own.culprits, own.tickets, own.serving_since = failure.reason, failure.ranks, [], None
        # A trial gets one chance: the controller is waiting to go back.
        own.phase = "down" if on_trial or own.failures > policy["max_restarts"] else "waiting"
