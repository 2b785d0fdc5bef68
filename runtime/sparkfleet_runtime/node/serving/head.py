"""Rank 0's decisions for the cluster: when all four may start, and when they must start again."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import rank, report
from sparkfleet_runtime.node.serving.pulse import LOOKS, Pulse
from sparkfleet_runtime.node.serving.report import Report
from sparkfleet_runtime.node.state import Deployment, Policy

# After this many times hang_timeout of good service, earlier failures are forgotten.
_STABLE = 5


class Failure(NamedTuple):
    reason: str
    ranks: list[int]
    counts: bool = True  # towards giving up; a reboot or a pulled cable is not the engine's fault


class Head:
    def __init__(self, layout: Layout, deployment: Deployment) -> None:
        self.layout, self.deployment = layout, deployment
        self._pool = ThreadPoolExecutor()
        self._heard = [time.monotonic()] * len(deployment["addresses"])
        self._compiled = 0.0
        self._pulse: Pulse | None = None

    def decide(self, own: Report, policy: Policy, on_trial: bool) -> None:
        """Updates `own`, whose `tickets` then tell every node whether to run."""
        if own.phase == "down":
            return
        reports = [own, *(fields and report.parse(fields) for fields in self._ask("/report"))]
        now = time.monotonic()
        self._heard = [now if seen else before for seen, before in zip(reports, self._heard, strict=True)]
        if own.phase == "waiting":
            self._gather(own, reports)
        elif failure := self._lost_rank(own, reports, policy) or self._stall(own, policy):
            self._fail(own, failure, policy, on_trial)

    def close(self) -> None:
        if self._pulse:
            self._pulse.ended.set()
        self._pulse = None

    def _ask(self, path: str) -> list[Any]:
        port = self.deployment["watch_port"]
        return list(
            self._pool.map(lambda peer: report.ask(peer, port, path), self.deployment["addresses"][1:])
        )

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
            if not seen and time.monotonic() - self._heard[number] > policy["hang_timeout"] / 2:
                return Failure(f"the node of rank {number} stopped answering", [number], counts=False)
        ended = {number: seen.trouble for number, seen in enumerate(reports) if seen and seen.trouble}
        return Failure("; ".join(f"rank {n} {how}" for n, how in ended.items()), [*ended]) if ended else None

    def _stall(self, own: Report, policy: Policy) -> Failure | None:
        pulse = self._pulse = self._pulse or Pulse(
            self.layout, self.deployment, policy, own.phase == "serving"
        )
        pulse.policy = policy
        silent = time.monotonic() - pulse.last
        if pulse.warm and own.phase == "starting":
            own.phase, own.serving_since = "serving", time.time()
        if silent > policy["start_timeout"]:
            return Failure(f"no completion within sparkfleet_start_timeout ({pulse.error})", [0])
        # Two looks short of the limit: one to see the last sign of life, and one to spare.
        patience = policy["hang_timeout"] * (LOOKS - 2) / LOOKS
        if not pulse.warm or silent < patience / 2:
            return None
        if rank.is_compiling(self.layout) or any(self._ask("/compiling")):
            self._compiled = time.monotonic()
        if min(silent, time.monotonic() - self._compiled) < patience:
            return None
        return Failure(f"the engine hung: no token for {silent:.0f} s ({pulse.error})", [0])

    def _fail(self, own: Report, failure: Failure, policy: Policy, on_trial: bool) -> None:
        self.close()
        if own.serving_since and time.time() - own.serving_since > _STABLE * policy["hang_timeout"]:
            own.failures = 0
        own.failures += failure.counts
        own.reason, own.culprits, own.tickets, own.serving_since = failure.reason, failure.ranks, [], None
        # A trial gets one chance: the controller is waiting to go back.
        own.phase = "down" if on_trial or own.failures > policy["max_restarts"] else "waiting"
