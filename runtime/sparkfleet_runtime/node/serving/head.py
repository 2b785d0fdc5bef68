"""Rank 0's decisions for one deployment: when all ranks may start, and when they must start again."""

from typing import Any, NamedTuple

from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import decide, drain, health, report
from sparkfleet_runtime.node.serving.decide import Doing
from sparkfleet_runtime.node.serving.pulse import LOOKS, Pulse
from sparkfleet_runtime.node.serving.report import Report
from sparkfleet_runtime.node.serving.trial import GATHER_SECONDS, THE_CHECKS
from sparkfleet_runtime.node.state import Deployment, Policy

# After this many times hang_timeout of good service, earlier failures are forgotten.
_STABLE = 5


class Failure(NamedTuple):
    reason: str
    ranks: list[int]
    counts: bool = True  # towards giving up; a reboot or a pulled cable is not the engine's fault


class Head:
    def __init__(self, machine: Machine, deployment: Deployment) -> None:
        self._machine = machine
        self._deployment = deployment
        now = machine.clock.monotonic()
        self._phase_began = now
        self._heard = [now] * len(deployment["addresses"])
        self._compiled = now
        self._first_look: dict[int, Doing] = {}  # at the ranks, since the engine fell silent
        self._pulse: Pulse | None = None

    def decide(self, own: Report, policy: Policy, on_trial: bool, is_held: bool) -> Failure | None:
        """Updates `own`, whose `tickets` then tell every node whether to run."""
        failure = self._advance(own, policy, on_trial, is_held)
        own["switching"] = on_trial or self._is_going_back(own)
        return failure

    def _is_going_back(self, own: Report) -> bool:
        """Whether this launch takes over from a failed trial, and all goes well so far."""
        if not own["ran_before"] or own["reason"]:
            return False
        if own["phase"] == "waiting":
            return self._seconds_in_phase() < GATHER_SECONDS
        return own["phase"] == "starting"

    def _advance(self, own: Report, policy: Policy, on_trial: bool, is_held: bool) -> Failure | None:
        if own["phase"] == "down":
            return None
        reports = self._reports(own)
        if own["phase"] == "waiting":
            self._gather(own, reports, is_held)
            return self._failure_to_gather(own, reports) if on_trial else None
        pulse = self._pulse_for(own, policy)
        failure = self._lost_rank(own, reports, pulse) or self._stall(pulse)
        if failure:
            # Where a node is silent or hindered, the engine has only failed for want of it.
            nodes_are_well = all(seen and not seen["obstacle"] for seen in reports)
            self._restart(own, failure, counts=failure.counts and nodes_are_well, policy=policy)
        elif own["phase"] == "starting" and pulse.is_warm:
            self._enter(own, "serving")
        elif own["phase"] == "serving" and self._seconds_in_phase() > _STABLE * policy["hang_timeout"]:
            own["failures"] = 0
        drain.end_if_abandoned(self._machine)
        return failure

    def close(self) -> None:
        if self._pulse:
            self._pulse.is_ended = True
        self._pulse = None

    def _ask_workers(self, path: str) -> list[Any]:
        workers = self._deployment["addresses"][1:]
        return self._machine.network.ask(workers, self._deployment["watch_port"], path)

    def _reports(self, own: Report) -> list[Report | None]:
        reports: list[Report | None] = [own]
        for fields in self._ask_workers("/report"):
            reports.append(report.parse(fields) if fields else None)
        now = self._machine.clock.monotonic()
        for rank, seen in enumerate(reports):
            if seen:
                self._heard[rank] = now
        return reports

    def _gather(self, own: Report, reports: list[Report | None], is_held: bool) -> None:
        for rank, seen in enumerate(reports):
            own["waiting_for"] = self._why_not_ready(rank, seen)
            if own["waiting_for"]:
                return
        if is_held:
            own["waiting_for"] = THE_CHECKS
            self._enter(own, "waiting")  # The time to gather counts from the end of the hold.
            return
        own["tickets"] = [seen["ticket"] for seen in reports if seen]
        if own["reason"]:
            own["restarts"] += 1
        self._enter(own, "starting")

    def _why_not_ready(self, rank: int, seen: Report | None) -> str | None:
        if not seen:
            where = f"{self._deployment['addresses'][rank]}:{self._deployment['watch_port']}"
            return f"rank {rank}, whose watchdog does not answer at {where}"
        if seen["obstacle"]:
            return f"rank {rank}, where {seen['obstacle']}"
        if seen["token"] != self._deployment["token"]:
            return f"rank {rank}, which has not taken up this launch"
        if seen["pid"] is not None:
            return f"rank {rank} to stop"
        return None

    def _failure_to_gather(self, own: Report, reports: list[Report | None]) -> Failure | None:
        """A proved launch waits for as long as it takes. A trial does not, as the one before could serve."""
        for rank, seen in enumerate(reports):
            # What stood in the way of the launch before need not hold for this one.
            if seen and seen["obstacle"] and seen["token"] == own["token"]:
                return Failure(f"on the node of rank {rank}, {seen['obstacle']}", [])
        if own["waiting_for"] and self._seconds_in_phase() > GATHER_SECONDS:
            reason = f"the ranks did not start within {GATHER_SECONDS} s, waiting for {own['waiting_for']}"
            return Failure(reason, [])
        return None

    def _pulse_for(self, own: Report, policy: Policy) -> Pulse:
        is_warm = own["phase"] == "serving"
        # Silence that a long timeout allowed must not count against a short one.
        if self._pulse and is_warm and self._pulse.policy != policy:
            self.close()
        if not self._pulse:
            self._pulse = Pulse(self._machine, self._deployment, policy, is_warm)
        self._pulse.policy = policy
        return self._pulse

    def _lost_rank(self, own: Report, reports: list[Report | None], pulse: Pulse) -> Failure | None:
        patience = pulse.policy["hang_timeout"] / 2
        # While the engine works, every rank does, and it is only a watchdog that is silent.
        engine_works = pulse.is_warm and pulse.silent_seconds() <= patience
        ended = {}
        for rank, seen in enumerate(reports):
            if not seen:
                if self._machine.clock.monotonic() - self._heard[rank] > patience and not engine_works:
                    return Failure(f"the node of rank {rank} stopped answering", [rank], counts=False)
            elif seen["ticket"] != own["tickets"][rank]:
                return Failure(f"rank {rank} was stopped, or its node rebooted", [rank], counts=False)
            elif seen["pid"] is None and seen["obstacle"]:
                return Failure(f"on the node of rank {rank}, {seen['obstacle']}", [], counts=False)
            elif seen["trouble"]:
                ended[rank] = seen
        if not ended:
            return None
        reason = "; ".join(f"rank {rank} {seen['trouble']}" for rank, seen in ended.items())
        return Failure(reason, list(ended), counts=not any(seen["excused"] for seen in ended.values()))

    def _stall(self, pulse: Pulse) -> Failure | None:
        silent, policy = pulse.silent_seconds(), pulse.policy
        if not pulse.is_warm:
            if silent > policy["start_timeout"]:
                return Failure(f"no completion within sparkfleet_start_timeout ({pulse.error})", [0])
            return None
        # Two looks short of the limit: one to see the last sign of life, and one to spare.
        patience = policy["hang_timeout"] * (LOOKS - 2) / LOOKS
        if silent < patience / 2:
            self._first_look = {}
            return None
        look = self._look_at_ranks()
        self._first_look = self._first_look or look
        now = self._machine.clock.monotonic()
        # No compile takes longer than a whole start may.
        if any(doing["compiling"] for doing in look.values()) and silent < policy["start_timeout"]:
            self._compiled = now
        # The engine may have stirred while the workers were asked.
        if min(pulse.silent_seconds(), now - self._compiled) < patience:
            return None
        frozen = decide.frozen_ranks(self._first_look, look)
        reason = f"the engine hung, and {decide.name_frozen(frozen)}: no token for {silent:.0f} s"
        return Failure(f"{reason} ({pulse.error})", frozen or [0])

    def _look_at_ranks(self) -> dict[int, Doing]:
        looks = [health.doing(self._machine), *self._ask_workers("/doing")]
        return {rank: doing for rank, doing in enumerate(looks) if doing}

    def _restart(self, own: Report, failure: Failure, counts: bool, policy: Policy) -> None:
        self.close()
        own["reason"] = failure.reason
        own["culprits"] = failure.ranks
        own["tickets"] = []
        if counts:
            own["failures"] += 1
        self._enter(own, "down" if counts and own["failures"] > policy["max_restarts"] else "waiting")

    def _enter(self, own: Report, phase: report.Phase) -> None:
        own["phase"] = phase
        self._phase_began = self._machine.clock.monotonic()

    def _seconds_in_phase(self) -> float:
        return self._machine.clock.monotonic() - self._phase_began
