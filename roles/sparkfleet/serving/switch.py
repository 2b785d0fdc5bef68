"""All that a controller writes about serving, in an order that is safe to interrupt anywhere."""

from collections.abc import Sequence
from typing import cast

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.described import Described
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.draining import finish_requests
from sparkfleet.release.plan import Run
from sparkfleet.remote.bundle import bundle, bundle_digest
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.site import secrets
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.serving import control, decide, history, trial
from sparkfleet_runtime.node.state import Cause, Deployment, Event, Identity, Selection, State, Terms
from sparkfleet_runtime.node.system import base


def needs_all(cluster: Cluster) -> str:
    return f"All ranks of {cluster.name} switch together. Run again without --limit."


class Switch:
    seen: Observed
    state: State

    def __init__(self, run: Run, cluster: Cluster) -> None:
        self.run = run
        self.cluster = cluster
        self.nodes = cluster.nodes
        self.attended: set[str] = set()  # the tokens of the trials that this run has begun or joined
        self._has_our_agent: set[Node] = set()
        self.look_again()

    def close_trial(self, reason: str) -> None:
        """Comes before any write. Otherwise rank 0 could prove a launch that the new state lacks."""
        if self.state["trial"]:
            failure = decide.failed(self.state["trial"]["token"], secrets.masked(reason))
            each(self.nodes, lambda node: node.call(trial.close, failure))
            self.look_again()

    def record(self, **changes: object) -> None:
        """Writes the changed state to every node, which also mends a damaged one."""
        self._advance(**changes)
        self._write(self.nodes, self.state)

    def select(self, selection: Selection) -> None:
        """Has the next write record the current launch under that profile."""
        self.state = decide.reselected(self.state, selection)

    def note(self, cause: Cause, changes: Sequence[str], launch: Described) -> None:
        """Has the next write tell of a change that takes no trial."""
        self.state = history.with_event(self.state, self.event(cause, changes, launch))

    def event(self, cause: Cause, changes: Sequence[str], launch: Described | None) -> Event:
        return Event(
            at=self.run.wall_clock(),
            by=self.run.operator(),
            cause=cause,
            changes=[secrets.masked(line) for line in changes],
            launch=secrets.masked(launch.title) if launch else None,
            release=launch.launch["release"] if launch else None,
            artifact=launch.launch["artifact"] if launch else None,
            outcome="done",
        )

    def stop(self, why: str = "") -> None:
        """It may reach only some nodes, so it changes nothing but what is wanted, and takes no new serial."""
        self.drain()
        self.close_trial("the cluster was stopped")
        stopped = self.seen.stored | {"wanted": "stopped", "serial": max(1, self.seen.stored["serial"])}
        # The trial stays on record, but why it has failed would be lost when rank 0 restarts.
        stopped["history"] = self.state.get("history", [])
        stopped = history.with_event(stopped, self.event("stop", [why] if why else [], None))
        # A node that was never deployed has nowhere to record it, and cannot serve either.
        surveys = self.seen.surveys.items()
        nodes = [node for node, survey in surveys if survey["state"]["serial"] or survey["damage"]]
        states = dict.fromkeys(nodes, stopped)
        # An inventory may list two clusters as one by mistake, so a stranger keeps its own launches.
        for node in self.seen.strangers:
            states[node] = self.seen.surveys[node]["state"] | {"wanted": "stopped"}
        errors = list(filter(None, each(nodes, lambda node: self._try_to_write(node, states[node]))))
        if errors and len(errors) == len(nodes):
            raise SparkfleetError("\n".join(["No node could record the stop, so serving goes on.", *errors]))
        for error in errors:
            self.run.warn(f"{error}\nThe other nodes have recorded the stop, which keeps all ranks down.")
        self.stop_ranks()

    def begin_trial(self, head: Node, tried: Deployment, terms: Terms, event: Event, held: bool) -> None:
        """Rank 0 comes last, so that the workers hold whatever it announces."""
        self.attended.add(tried["token"])
        self.state = history.with_event(self.state, event | {"outcome": "open", "token": tried["token"]})
        self._advance(wanted="running", trial=tried, terms=terms)
        self._write([node for node in self.nodes if node is not head], self.state)
        self._install_agent(head)
        head.call(trial.begin, self.state, held)

    def narrow_to(self, members: Sequence[Node]) -> None:
        """Takes this cluster's state from the other nodes, and writes no more to them."""
        seen = self.seen
        others = [node for node in self.nodes if node not in members and node not in seen.strangers]
        each(others, lambda node: node.call(control.forget))
        self.nodes = list(members)

    def look_again(self) -> None:
        self.seen = Observed(self.cluster)
        self.state = self.seen.state
        verdict = self.seen.verdict
        if verdict and verdict["outcome"] != "open" and verdict["token"] not in self.attended:
            self.state = history.as_unattended(self.state, verdict["token"])

    def drain(self) -> None:
        for head, launch in self.seen.endpoints().items():
            finish_requests(self.run, head, launch)

    def stop_ranks(self) -> None:
        each(self.nodes, lambda node: node.call(control.stop_rank))

    def _advance(self, **changes: object) -> None:
        self.state = cast(State, {**self.state, **changes, "serial": self.state["serial"] + 1})
        recorded = self.state.get("cluster")
        # When a cluster is split, the part with the new name must not pass for the other.
        if not recorded or recorded["name"] != self.cluster.name:
            self.state["cluster"] = Identity(name=self.cluster.name, id=self.run.new_token())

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
