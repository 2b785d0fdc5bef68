"""Trying a launch: beginning its trial, waiting for rank 0's verdict, and telling where that leaves things.

A run may end between any two of these calls, and the nodes still come to rest on a proved launch.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

from sparkfleet.checks.glm_faults import lacking_patches
from sparkfleet.cluster.described import Described
from sparkfleet.cluster.launch import model_of
from sparkfleet.cluster.profiles import named
from sparkfleet.cluster.put_off import Hold
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.serving import differences, exam, fast_launch, waiting
from sparkfleet.serving.members import Leavers
from sparkfleet.serving.switch import Switch
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.serving import control, logprobs, staged, trial
from sparkfleet_runtime.node.state import (
    Cause,
    Deployment,
    Launch,
    Policy,
    Terms,
    Trait,
    launch_part,
    place_of,
    profile_of,
    selection_part,
)

_ON_THEIR_OWN = "The nodes finish or undo the switch by themselves. deploys/status.py tells how it has ended."
_MAY_STAY_STOPPED = (
    "The ranks were to move, so the cluster stays stopped unless the nodes prove the switch. "
    "deploys/status.py tells how it has ended."
)

_SAME_AS_BEFORE = (
    "That is also what served before, so the nodes start it again, without a proof. deploys/status.py tells "
    "whether it serves. To go further back, run deploys/rollback.py."
)

_NOISE_SECONDS = 60.0  # for each request, which may queue behind those of users

# Runs the checks that were put off, and returns the launch that follows from them.
Checks = Callable[[Hold], Described]


class _TrialEnded(Exception):
    """Rank 0's verdict says why."""


def can_join(switch: Switch, wanted: Described, policy: Policy) -> bool:
    """Whether an interrupted run's trial is still going, and is the one that this run would begin."""
    running, terms = switch.state["trial"], switch.state["terms"]
    if not (running and terms and switch.seen.active) or switch.seen.is_outdated:
        return False
    # Only the run that holds a trial would let it start.
    if any(each(switch.nodes, lambda node: node.call(trial.is_held, running["token"]))):
        return False
    if (launch_part(running), selection_part(running)) != (wanted.launch, wanted.selection):
        return False
    tolerance = _tolerance(switch, wanted.launch)
    return terms["policy"] == policy and terms["tolerance"] == tolerance and not terms["abandon"]


def _tolerance(switch: Switch, launch: Launch, measured: float | None = None) -> float | None:
    """Only answers of the same model can be compared. `measured` stands in for a noise not on record."""
    current = switch.state["current"]
    if not current or current["artifact"] != launch["artifact"]:
        return None
    own = switch.cluster.settings.logprob_tolerance
    return own or logprobs.tolerance_for(current, launch, current.get("noise", measured))


class Attempt:
    """A trial that is still open must be one to join.

    `cause` goes into the history, with `remarks` and with what differs from the launch before.
    A rollback gives `abandon`, to which later deploys must not return. Its answers are not compared.
    """

    def __init__(
        self,
        switch: Switch,
        wanted: Described,
        policy: Policy,
        cause: Cause,
        remarks: Sequence[str] = (),
        abandon: Trait | None = None,
    ) -> None:
        self._switch = switch
        self._run = switch.run
        self._wanted = wanted
        self._cause = cause
        self._remarks = remarks
        self._is_rollback = abandon is not None
        self._is_restart = cause in ("restart", "maintenance")
        self._old = switch.state["current"]
        self._before = switch.seen.described(self._old) if self._old else None
        self._tried = switch.state["trial"] or self._new_trial()
        switch.attended.add(self._tried["token"])
        joined = switch.state["terms"]
        self._terms = joined or Terms(
            policy=policy,
            tolerance=None if self._is_rollback else _tolerance(switch, wanted.launch),
            abandon=abandon or {},
            otherwise="stopped",
        )
        self._was_running = (joined["otherwise"] if joined else switch.state["wanted"]) == "running"
        self._has_restarted = bool(joined)  # whether the ranks may have been stopped
        self._measured: float | None = None  # the old launch's noise, where that is not on record
        self._old_owners = switch.seen.placement(self._old) if self._old else {}

    @property
    def _launch(self) -> Launch:
        return self._wanted.launch

    def carry_out(self, checks: Checks | None = None) -> None:
        """Raises unless the launch is proved."""
        switch = self._switch
        each(switch.nodes, lambda node: node.call(staged.require_staged, self._launch))
        head = self._head()
        cause = ""
        try:
            if not switch.state["trial"]:
                self._begin(head, held=bool(checks))
            if checks:
                self._check(head, checks)
            waiting.for_verdict(self._run, head, self._tried["token"])
        except _TrialEnded:
            pass
        except SparkfleetError as error:
            cause = str(error)
        self._learn_outcome(cause)

        current = switch.state["current"]
        if current and current["token"] == self._tried["token"]:
            self._keep(current)
            return
        verdict = switch.seen.verdict
        failure = self._failure(cause)
        standing = self._go_back()
        remedy = "" if self._is_rollback else self._remedy(verdict["reason"] if verdict else "")
        raise SparkfleetError(f"{failure}\n{standing}{self._kept_profile()}{remedy}")

    def _kept_profile(self) -> str:
        if not self._old or profile_of(self._old) == self._wanted.profile:
            return ""
        return f" {self._switch.cluster.name} stays with {named(profile_of(self._old))}."

    def _remedy(self, reason: str) -> str:
        cluster = self._switch.cluster
        # What the stack says by now has no part in a restart.
        lacking = [] if self._is_restart else lacking_patches(model_of(self._run, cluster), cluster.stack)
        return "\n".join([fast_launch.remedy(self._launch, self._old), *exam.remedy(reason, lacking)])

    def _new_trial(self) -> Deployment:
        wanted = self._wanted
        own = {"label": wanted.label, "token": self._run.new_token(), "answers": []}
        return cast(Deployment, {**wanted.launch, **wanted.selection, **own})

    def _open_trial(self, head: Node, held: bool) -> None:
        changes = differences.between(self._before, self._wanted, to_keep=True) if self._before else []
        event = self._switch.event(self._cause, [*self._remarks, *changes], self._wanted)
        self._switch.begin_trial(head, self._tried, self._terms, event, held)

    def _head(self) -> Node:
        owners = self._switch.seen.placement(self._launch)
        for address, node in owners.items():
            if not node:
                raise SparkfleetError(f"No node has {address}, so nothing was switched. Check its cable.")
        return cast(Node, owners[self._launch["addresses"][0]])

    def _begin(self, head: Node, held: bool) -> None:
        self._set_terms(head)
        if self._old and self._was_running and place_of(self._old) != place_of(self._launch):
            self._stop_to_move(self._old)
        else:
            self._drain_in_place()
        self._open_trial(head, held)
        self._has_restarted = True

    def _set_terms(self, head: Node) -> None:
        paper = exam.for_trial(self._switch.cluster, head, self._launch, self._old)
        if self._is_rollback:
            paper = exam.waived(paper)
        elif self._is_restart and self._old:
            paper = exam.as_before(paper, self._old)
        self._terms["exam"] = paper
        if self._old and "noise" not in self._old and self._terms["tolerance"] is not None:
            self._measured = self._measure_noise(self._old)
            self._terms["tolerance"] = _tolerance(self._switch, self._launch, self._measured)

    def _measure_noise(self, old: Deployment) -> float | None:
        """An older sparkfleet recorded none, but that launch can be asked while it still serves."""
        seen = self._switch.seen
        if seen.head and seen.is_serving:
            with suppress(SparkfleetError):
                return seen.head.call(control.noise, old, _NOISE_SECONDS)
        return None

    def _stop_to_move(self, old: Deployment) -> None:
        """Otherwise two nodes could each take themselves for rank 0."""
        switch = self._switch
        switch.drain()
        self._has_restarted = True
        switch.record(wanted="stopped")
        switch.stop_ranks()
        Leavers(old, self._old_owners).await_stop(self._run)

    def _drain_in_place(self) -> None:
        switch = self._switch
        switch.drain()
        # The nodes must agree on what a failure goes back to.
        if switch.state["serial"] and not switch.seen.agreed:
            switch.record()
        if self._old and self._was_running:
            self._terms["otherwise"] = "running"

    def _check(self, head: Node, checks: Checks) -> None:
        """Runs them in the held trial, and lets the ranks start."""
        hold = Hold(self._tried["token"], partial(self._hold, head, True))
        waiting.for_room(self._run, head, hold)
        planned = self._launch
        self._wanted = checks(hold)
        if self._launch == planned:
            self._hold(head, False)
            return
        hold.renew()
        self._switch.close_trial("a speed-up failed its check")
        self._tried = self._new_trial()
        self._terms["tolerance"] = _tolerance(self._switch, self._launch, self._measured)
        self._open_trial(head, held=False)

    def _hold(self, head: Node, held: bool) -> None:
        if not head.call(trial.hold, self._tried["token"], self._terms, held):
            raise _TrialEnded

    def _learn_outcome(self, cause: str) -> None:
        try:
            self._switch.look_again()
            self._switch.close_trial(cause)
        except SparkfleetError as error:
            may_stay_stopped = self._was_running and self._terms["otherwise"] == "stopped"
            outlook = _MAY_STAY_STOPPED if may_stay_stopped and self._old else _ON_THEIR_OWN
            lines = dict.fromkeys(filter(None, (cause, str(error), outlook)))
            raise SparkfleetError("\n".join(lines)) from None

    def _keep(self, proved: Deployment) -> None:
        if self._old and self._terms["tolerance"] is not None:
            line = logprobs.compare(self._old, proved, self._terms["tolerance"])
            noise = self._old.get("noise", self._measured)
            if noise is not None:
                line += f". The old launch's own noise was {noise:.2g}"
            self._run.say(f"    {line}")
        try:
            self._switch.record()
        except SparkfleetError as error:
            kept = f"The launch of {self._wanted.title} is proved, and the nodes keep it."
            raise SparkfleetError(f"{error}\n{kept} Deploy again, to update their records.") from None

    def _failure(self, cause: str) -> str:
        seen = self._switch.seen
        failed = f"{self._wanted.switch_from(self._before)} failed"
        if cause or not seen.verdict:
            return f"{failed}: {cause or 'no node has it on record.'}"
        logs = ""
        with suppress(SparkfleetError):  # The reason matters more.
            logs = waiting.logs(seen.reports, seen.verdict["culprits"], self._tried["token"])
        return f"{failed}: {seen.verdict['reason']}.{logs}"

    def _go_back(self) -> str:
        """Returns where the cluster stands. Unless the ranks were to move, the nodes go back alone."""
        old, policy = self._switch.state["current"], self._switch.state["policy"]
        try:
            if old and policy and self._was_running:
                return self._go_back_to(old, policy)
            self._stay_stopped()
            return "All ranks are stopped."
        except SparkfleetError as error:
            return f"Going back has not succeeded so far. deploys/status.py tells whether it does. {error}"

    def _go_back_to(self, old: Deployment, policy: Policy) -> str:
        switch = self._switch
        title = (self._before or switch.seen.described(old)).title
        is_stopped = switch.state["wanted"] == "stopped"
        members = list(filter(None, self._old_owners.values()))
        moves = place_of(old) != place_of(self._launch)
        if is_stopped and moves and members and not any(map(switch.seen.has_stopped, members)):
            switch.narrow_to(members)
            return f"No node that runs {title} could record the stop, so it is left as it was."
        if is_stopped and (obstacle := Leavers(old, self._old_owners).obstacle_to_return()):
            self._stay_stopped()
            return f"All ranks are stopped, since the launch before {obstacle}."
        if moves:
            switch.narrow_to(members)
        if is_stopped:
            # In two steps, so that a node that misses the second is seen to be stopped.
            switch.record()
            switch.record(wanted="running")
        if launch_part(old) == self._launch and self._has_restarted:
            self._tidy()
            return _SAME_AS_BEFORE
        if self._has_restarted:
            self._run.say(f"    That failed. Going back to {title}")
        waiting.for_service(self._run, replace(switch.cluster, nodes=switch.nodes), old, policy)
        self._tidy()
        if self._has_restarted:
            return f"All ranks went back to {title}, which serves again."
        return f"The trial did not begin, and {title} still serves."

    def _stay_stopped(self) -> None:
        self._tidy()
        self._switch.stop_ranks()

    def _tidy(self) -> None:
        """Takes the failed trial out of the records. They mean the same with it, so this may fail."""
        with suppress(SparkfleetError):
            self._switch.record()
