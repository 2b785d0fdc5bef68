"""Changing what four nodes serve: all of them, or none."""

from collections.abc import Mapping
from typing import Any, cast

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.plan import Run
from sparkfleet.remote.channel import Unreachable
from sparkfleet.remote.parallel import each
from sparkfleet.serving import abandoned, fast_launch, proof
from sparkfleet.serving.abandoned import Trait
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.serving import control, staged
from sparkfleet_runtime.node.state import Deployment, Launch, Policy, State


def launch_part(deployment: Mapping[str, Any]) -> Launch:
    return cast(Launch, {name: deployment[name] for name in Launch.__annotations__ if name in deployment})


def needs_all(cluster: Cluster) -> str:
    return f"All four ranks of {cluster.name} switch together. Run again without --limit."


class Switch:
    def __init__(self, run: Run, cluster: Cluster) -> None:
        self.run = run
        self.cluster, self.nodes = cluster, cluster.nodes
        self.seen = Observed(cluster)
        self.state = self.seen.state

    def record(self, **changes: object) -> None:
        """Writes the changed state to every node, whose watchdog then acts on it."""
        self.state = cast(State, {**self.state, **changes, "serial": self.state["serial"] + 1})
        each(self.nodes, lambda node: node.call(control.record, self.state))

    def stop(self) -> None:
        self._drain()
        self.record(wanted="stopped", trial=None)
        each(self.nodes, lambda node: node.call(control.stop_rank))

    def to(self, launch: Launch, policy: Policy, compare: bool, abandon: Trait | None = None) -> None:
        """Tries `launch`, and keeps it only if it is proved.

        `compare` holds it to the current answers. `abandon` is what later deploys must not return to.
        """
        each(self.nodes, lambda node: node.call(staged.require_staged, launch))
        before, old = self.state, self.state["current"]
        trial = self._unfinished(launch)
        traits = before.get("abandoned", []) + ([abandon] if abandon else [])
        try:
            if not trial:
                trial = Deployment(**launch, token=self.run.new_token(), answers=[])
                self._drain()
            self.record(wanted="running", trial=trial, policy=policy, abandoned=traits)
            trial = trial | {"answers": proof.prove(self.run, self.nodes, trial, policy)}
            if compare and old and old["artifact"] == launch["artifact"]:
                self._compare(old, trial)
        except SparkfleetError as error:
            remedy = fast_launch.remedy(launch, old) if compare else ""
            raise SparkfleetError(f"{error}\n{self._go_back(before, launch)}{remedy}") from None
        restarted = old and launch_part(old) == launch
        previous = before["previous"] if restarted else old
        traits = abandoned.without(traits, launch)
        self.record(current=trial, previous=previous, trial=None, abandoned=traits)

    def _unfinished(self, launch: Launch) -> Deployment | None:
        """An interrupted run's trial of the same launch, if it is still going."""
        trial = self.state["trial"]
        outdated = any(survey["outdated"] for survey in self.seen.surveys.values())
        return (
            trial
            if trial and launch_part(trial) == launch and self.seen.phase != "down" and not outdated
            else None
        )

    def _drain(self) -> None:
        if self.seen.is_serving and self.seen.head and self.seen.active:
            limit = self.cluster.settings.drain_timeout
            self.run.say(f"    Letting running requests finish, for up to {limit:g} s")
            if left := self.seen.head.call(control.drain, self.seen.active, limit):
                self.run.warn(f"{left} requests outlasted sparkfleet_drain_timeout and are cut off.")

    def _compare(self, old: Deployment, new: Deployment) -> None:
        allowed = self.cluster.settings.logprob_tolerance
        if old.get("speedups") == new.get("speedups"):
            moved = proof.distance(old["answers"], new["answers"])
            measure = ""
        else:
            moved = proof.typical_distance(old["answers"], new["answers"])
            measure = " on average"
        if moved > allowed:
            raise SparkfleetError(
                f"Release {new['release']} answers differently from {old['release']} on the same model: a "
                f"logprob moved by {moved:.3g}{measure}, and sparkfleet_logprob_tolerance is {allowed:g}. "
                "If that is meant, raise it for one run."
            )
        self.run.say(f"    Logprobs are within {moved:.2g} of those before{measure} (allowed: {allowed:g})")

    def _go_back(self, before: State, failed: Launch) -> str:
        """Returns where that has left the cluster."""
        old, policy = before["current"], before["policy"] or self.state["policy"]
        wanted = before["wanted"] if old else "stopped"
        try:
            self.record(wanted=wanted, trial=None, policy=policy, abandoned=before.get("abandoned", []))
            if not (old and policy and wanted == "running"):
                each(self.nodes, lambda node: node.call(control.stop_rank))
                return "All four ranks are stopped."
            if launch_part(old) == failed:
                return "That is also what served before. To go further back, run deploys/rollback.py."
            self.run.say(f"    That failed. Going back to release {old['release']}")
            proof.prove(self.run, self.nodes, old, policy)
        except Unreachable as error:
            return f"The nodes that answer are set back; the next run completes that. {error}"
        except SparkfleetError as error:
            return f"Going back failed too: {error}"
        return f"All four ranks went back to release {old['release']}, which serves again."
