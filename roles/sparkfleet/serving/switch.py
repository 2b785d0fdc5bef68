"""Changing what the nodes serve. The controller only writes the state, and rank 0 judges each trial.

So a run may end between any two of its calls, and the nodes still come to rest on a proved launch.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed, placement, unplaced
from sparkfleet.release.plan import Run
from sparkfleet.remote.bundle import bundle, bundle_digest
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.serving import fast_launch, waiting
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.serving import control, decide, drain, logprobs, staged, trial
from sparkfleet_runtime.node.state import (
    Deployment,
    Launch,
    Policy,
    State,
    Terms,
    Trait,
    launch_part,
    place_of,
)
from sparkfleet_runtime.node.system import base

_ON_THEIR_OWN = "The nodes finish or undo the switch by themselves. deploys/status.py tells how it has ended."
_REPLACED = "another deploy ended the trial"


def needs_all(cluster: Cluster) -> str:
    return f"All ranks of {cluster.name} switch together. Run again without --limit."


class Switch:
    def __init__(self, run: Run, cluster: Cluster) -> None:
        self.run = run
        self.cluster = cluster
        self.nodes = cluster.nodes
        self.seen = Observed(cluster)
        self.state = self.seen.state
        self._has_restarted = False  # whether this switch may have stopped the ranks
        self._has_our_agent: set[Node] = set()

    def close_trial(self, reason: str = _REPLACED) -> None:
        """Comes before any write. Otherwise rank 0 could prove a launch that the new state lacks."""
        if self.state["trial"]:
            failure = decide.failed(self.state["trial"]["token"], reason)
            each(self.nodes, lambda node: node.call(trial.close, failure))
            self._look_again()

    def can_join(self, launch: Launch, policy: Policy) -> bool:
        """Whether an interrupted run's trial is still going, and is the one that this run would begin."""
        running, terms = self.state["trial"], self.state["terms"]
        if not (running and terms and self.seen.active) or self.seen.is_outdated:
            return False
        is_same = launch_part(running) == launch and terms["policy"] == policy
        return is_same and terms["tolerance"] == self._tolerance(launch) and not terms["abandon"]

    def record(self, **changes: object) -> None:
        """Writes the changed state to every node, which also mends a damaged one."""
        self._advance(**changes)
        self._write(self.nodes, self.state)

    def stop(self) -> None:
        """It may reach only some nodes, so it changes nothing but what is wanted, and takes no new serial."""
        self._drain()
        self.close_trial("the cluster was stopped")
        stopped = self.seen.stored | {"wanted": "stopped", "serial": max(1, self.seen.stored["serial"])}
        nodes = [
            node
            for node, survey in self.seen.surveys.items()
            if survey["state"]["serial"] or survey["damage"]
        ]
        errors = list(filter(None, each(nodes, lambda node: self._try_to_write(node, stopped))))
        if errors and len(errors) == len(nodes):
            raise SparkfleetError("\n".join(["No node could record the stop, so serving goes on.", *errors]))
        for error in errors:
            self.run.warn(f"{error}\nThe other nodes have recorded the stop, which keeps all ranks down.")
        self._stop_ranks()

    def to(self, launch: Launch, policy: Policy, abandon: Trait | None = None) -> None:
        """Tries `launch`, and keeps it only if it is proved. An open trial must be one to join.

        A rollback gives `abandon`, to which later deploys must not return. Its answers are not compared.
        """
        each(self.nodes, lambda node: node.call(staged.require_staged, launch))
        head = self._head_of(launch)
        old, joined = self.state["current"], self.state["terms"]
        was_running = (joined["otherwise"] if joined else self.state["wanted"]) == "running"
        tolerance = self._tolerance(launch) if abandon is None else None
        tried = self.state["trial"] or Deployment(**launch, token=self.run.new_token(), answers=[])
        cause = ""
        try:
            if not joined:
                terms = Terms(policy=policy, tolerance=tolerance, abandon=abandon or {}, otherwise="stopped")
                self._begin(head, tried, terms)
            self._has_restarted = True
            waiting.for_verdict(self.run, head, tried["token"])
        except SparkfleetError as error:
            cause = str(error)
        self._learn_outcome(cause)

        proved = self.state["current"]
        if not proved or proved["token"] != tried["token"]:
            lines = [self._failure(tried, cause), self._go_back(tried, was_running)]
            remedy = fast_launch.remedy(launch, old) if abandon is None else ""
            raise SparkfleetError("\n".join(lines) + remedy)
        if old and tolerance is not None:
            self.run.say(f"    {logprobs.compare(old, proved, tolerance)}")
        try:
            self.record()
        except SparkfleetError as error:
            kept = f"Release {launch['release']} is proved, and the nodes keep it."
            raise SparkfleetError(
                f"{error}\n{kept} Deploy again, to bring their records up to date."
            ) from None

    def _tolerance(self, launch: Launch) -> float | None:
        """Only answers of the same model can be compared."""
        current = self.state["current"]
        is_same_model = current and current["artifact"] == launch["artifact"]
        return self.cluster.settings.logprob_tolerance if is_same_model else None

    def _head_of(self, launch: Launch) -> Node:
        owners = placement(self.cluster, launch)
        for address, node in owners.items():
            if not node:
                raise SparkfleetError(
                    f"No node has the address {address}, so nothing was switched. Check its cable."
                )
        return cast(Node, owners[launch["addresses"][0]])

    def _begin(self, head: Node, tried: Deployment, terms: Terms) -> None:
        # The nodes must agree on what a failure goes back to.
        if self.state["serial"] and not self.seen.agreed:
            self.record()
        self._drain()
        current = self.state["current"]
        if current and self.state["wanted"] == "running":
            if place_of(current) == place_of(tried):
                terms["otherwise"] = "running"
            else:
                # Otherwise two nodes could each take themselves for rank 0.
                self._has_restarted = True
                self.record(wanted="stopped")
                self._stop_ranks()
        self._advance(wanted="running", trial=tried, terms=terms)
        self._write([node for node in self.nodes if node is not head], self.state)
        self._install_agent(head)
        head.call(trial.begin, self.state)

    def _learn_outcome(self, cause: str) -> None:
        try:
            self._look_again()
            self.close_trial(cause)
        except SparkfleetError as error:
            lines = dict.fromkeys(filter(None, (cause, str(error), _ON_THEIR_OWN)))
            raise SparkfleetError("\n".join(lines)) from None

    def _failure(self, tried: Deployment, cause: str) -> str:
        verdict = self.seen.verdict
        if cause or not verdict:
            return f"The switch to release {tried['release']} failed: {cause or _REPLACED}"
        logs = ""
        with suppress(SparkfleetError):  # The reason matters more.
            logs = waiting.logs(self.seen.reports, verdict["culprits"], tried["token"])
        return f"Release {tried['release']} failed its trial: {verdict['reason']}.{logs}"

    def _go_back(self, failed: Deployment, was_running: bool) -> str:
        """Returns where the cluster stands. Unless the ranks were to move, the nodes go back alone."""
        old, policy = self.state["current"], self.state["policy"]
        try:
            if not (old and policy and was_running):
                self._tidy()
                self._stop_ranks()
                return "All ranks are stopped."
            if self.state["wanted"] == "stopped":
                if gone := unplaced(self.cluster, old):
                    self._tidy()
                    self._stop_ranks()
                    return f"All ranks are stopped, since the launch before needs a node at {gone[0]}."
                # In two steps, so that a node that misses the second is seen to be stopped.
                self.record()
                self.record(wanted="running")
            if launch_part(old) == launch_part(failed):
                self._tidy()
                return "That is also what served before. To go further back, run deploys/rollback.py."
            if self._has_restarted:
                self.run.say(f"    That failed. Going back to release {old['release']}")
            waiting.for_service(self.run, self.cluster, old, policy)
        except SparkfleetError as error:
            return f"Going back has not succeeded so far. deploys/status.py tells whether it does. {error}"
        self._tidy()
        if not self._has_restarted:
            return f"The trial did not begin, and release {old['release']} still serves."
        return f"All ranks went back to release {old['release']}, which serves again."

    def _tidy(self) -> None:
        """Takes a failed trial out of the records. They mean the same with it, so this may fail."""
        with suppress(SparkfleetError):
            self.record()

    def _look_again(self) -> None:
        self.seen = Observed(self.cluster)
        self.state = self.seen.state

    def _drain(self) -> None:
        if self.seen.is_serving and self.seen.head and self.seen.active:
            limit = self.cluster.settings.drain_timeout
            self.run.say(f"    Letting running requests finish, for up to {limit:g} s")
            if left := self.seen.head.call(drain.drain, self.seen.active, limit):
                self.run.warn(f"{left} requests outlasted sparkfleet_drain_timeout and are cut off.")

    def _stop_ranks(self) -> None:
        each(self.nodes, lambda node: node.call(control.stop_rank))

    def _advance(self, **changes: object) -> None:
        self.state = cast(State, {**self.state, **changes, "serial": self.state["serial"] + 1})

    def _write(self, nodes: Sequence[Node], state: State) -> None:
        def write(node: Node) -> None:
            self._install_agent(node)
            node.call(control.record, state)

        each(nodes, write)

    def _try_to_write(self, node: Node, state: State) -> str | None:
        try:
            self._write([node], state)
        except SparkfleetError as error:
            return str(error)
        return None

    def _install_agent(self, node: Node) -> None:
        """An older watchdog could not read what this version writes."""
        if node not in self._has_our_agent and node.call(base.agent_digest) != bundle_digest():
            node.call(base.install_agent, bundle())
        self._has_our_agent.add(node)
