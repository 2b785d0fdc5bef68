"""One cluster's checks: which are due, and running one on its nodes."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations

from sparkfleet import console
from sparkfleet.checks.small_launch import small_launch
from sparkfleet.checks.stages import Stage
from sparkfleet.cluster import speedups
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.launch import launch_of, model_of, policy_of
from sparkfleet.cluster.put_off import Hold
from sparkfleet.cluster.values import KnownDrafter
from sparkfleet.release.plan import Run
from sparkfleet.release.steps import names
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.site import engine_flags
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.builds.stamps import ALL_REDUCE, BACKEND, ENGINE, FLAGS, Outcome
from sparkfleet_runtime.node.checks import survey, unit
from sparkfleet_runtime.node.checks.order import Subject
from sparkfleet_runtime.node.state import Launch
from sparkfleet_runtime.wording import grouped

_SECONDS = {FLAGS: 600, BACKEND: 900, ALL_REDUCE: 300}  # the engine has sparkfleet_start_timeout
_ON_ONE_NODE = (FLAGS, BACKEND)  # the others' ranks meet
_GRAPHLESS = {"linear", "reference"}


class Trial:
    def __init__(self, run: Run, cluster: Cluster, hold: Hold | None = None) -> None:
        """With a `hold`, the serving ranks have stopped to make room."""
        self.run, self.cluster = run, cluster
        self._hold = hold
        self.model, self.policy = model_of(run, cluster), policy_of(run, cluster)
        self._serving = launch_of(run, cluster, artifact="")
        # The certificate reaches the nodes only with the switch, and no check depends on it.
        self._serving.pop("tls", None)
        self.wish = speedups.wanted(run, cluster, self._serving["args"])
        # A stamp is for all that is wished, and says what of it had to be left out.
        self.launch, self.subject = self._with(self.wish.names)
        found = each(
            cluster.nodes, lambda node: node.call(survey.survey, self.launch, self.policy, self.subject)
        )
        self.surveys = dict(zip(cluster.nodes, found, strict=True))

    def nodes_for(self, check: str) -> list[Node]:
        """One node reads the flags, and the backend is each node's own affair. The others need all."""
        if check == ALL_REDUCE and len(self.cluster.members) == 1:
            return []
        if (check == BACKEND and not self.model.exl3) or (check == ENGINE and not self.model.small):
            return []
        willing = [node for node in self.cluster.nodes if check not in node.settings.skip_checks]
        if check == FLAGS:
            return willing[:1]
        return willing if check == BACKEND or len(willing) == len(self.cluster.members) else []

    def due(self, check: str) -> list[Node]:
        if check == ENGINE:
            failures = self.failures()
            again = failures is None or (failures and self.cluster.settings.speedups_retry)
            return self.nodes_for(check) if again else []
        lacking = [node for node in self.nodes_for(check) if check not in self.surveys[node]["passed"]]
        return self.nodes_for(check) if lacking and check != BACKEND else lacking

    def foreseen(self, check: str) -> list[Node]:
        """Those on which it will be due, since the engine is tried with the backend that is then chosen."""
        if check == ENGINE and self.due(BACKEND):
            return self.nodes_for(check)
        return self.due(check)

    def failures(self) -> speedups.Failures:
        """A verdict counts only if all nodes hold it: a deploy may have been killed as it stamped them."""
        held = [found["passed"].get(ENGINE) for found in self.surveys.values()]
        if not held[0] or any(stamp != held[0] for stamp in held):
            return None
        return held[0].get("left_out", {})

    def obstacles(self, check: str, nodes: Sequence[Node]) -> dict[Node, str]:
        return {node: why for node in nodes if (why := self.surveys[node]["obstacles"].get(check))}

    def perform(self, check: str, nodes: Sequence[Node]) -> dict[Node, Outcome]:
        """Stamps the nodes if it passes on all, and raises if it fails on any."""
        stage = Stage(nodes[0], check, self.launch)
        with console.gauge(f"Checking {check}", stage.text):
            outcomes = self._narrow_down(nodes) if check == ENGINE else self._outcomes(check, nodes)
        if self._hold:
            self._hold.renew()  # Nodes that end the trial kill the check, which says nothing of the release.
        postponed = {node: found for node, found in outcomes.items() if found["state"] == "postponed"}
        failed = _reasons(outcomes)
        # A rank that gave way takes its peers with it, through no fault of theirs.
        if failed and (check == BACKEND or not postponed):
            raise self._failure(check, failed)
        if postponed and check == FLAGS:
            raise SparkfleetError(
                f"The check {FLAGS} ran out of memory beside the serving model on {names(nodes)}, so nothing "
                "was switched. Free some memory there, or run deploys/stop.py first."
            )
        if postponed and self._hold:
            raise SparkfleetError(f"the check {check} was cut short, since the nodes have ended the trial.")
        if postponed:
            return postponed
        if check == BACKEND:
            self._refuse_a_mix(outcomes)
        else:
            outcomes = dict.fromkeys(nodes, outcomes[nodes[0]])
        each(
            nodes, lambda node: node.call(unit.record_pass, check, self.launch, self.subject, outcomes[node])
        )
        return outcomes

    def _with(self, tried: Sequence[str]) -> tuple[Launch, Subject]:
        drafter = self.run.find(KnownDrafter, self.cluster)
        small = small_launch(self.model, self._serving["args"], tried, drafter.config if drafter else None)
        flags = [flag.words for flag in engine_flags.parse(self._serving["args"])]
        return self._serving | {"api_host": "127.0.0.1", "args": small.args}, small.subject | {"flags": flags}

    def _narrow_down(self, nodes: Sequence[Node]) -> dict[Node, Outcome]:
        """Starts the engine with all speed-ups, and then with fewer until it passes."""
        blame: dict[str, str] = {}
        for tried in _fallbacks(self.wish.names):
            outcomes = self._outcomes(ENGINE, nodes, tried)
            states = {found["state"] for found in outcomes.values()}
            if "failed" not in states or "postponed" in states or not tried:
                break
            reason = self._set_aside(tried, _reasons(outcomes))
            self.run.say(f"    With {' and '.join(tried)}, {ENGINE} failed on {reason}. Trying with less.")
            blame |= dict.fromkeys(tried, reason)
        for outcome in outcomes.values():
            outcome["left_out"] = {name: why for name, why in blame.items() if name not in tried}
        return outcomes

    def _set_aside(self, tried: Sequence[str], reasons: Mapping[Node, str]) -> str:
        """Keeps the logs of a failed start, and returns the failure in one line."""
        name = "-".join([ENGINE, *tried]).replace(" ", "-")
        logs = each(self.cluster.nodes, lambda node: node.call(unit.set_aside, ENGINE, name, self.launch))
        node, reason = next(iter(reasons.items()))
        log = logs[self.cluster.nodes.index(node)]
        if log["first_error"]:
            return f"{node.name}: {reason} ({log['first_error']}; see {log['path']})"
        return f"{node.name}: {reason} (see {log['path']})"

    def _outcomes(self, check: str, nodes: Sequence[Node], tried: Sequence[str] = ()) -> dict[Node, Outcome]:
        launch, subject = self._with(tried)
        launch = {**launch, **nodes[0].call(unit.free_ports)}

        def start(node: Node) -> None:
            if check not in _ON_ONE_NODE:
                node.call(unit.ensure_firewall, launch, self.policy)
            node.call(unit.start, check, launch, node.rank, subject, self._hold.token if self._hold else None)

        limit = _SECONDS.get(check, self.cluster.settings.start_timeout)
        deadline = time.monotonic() + limit
        ended: dict[Node, Outcome] = {}
        try:
            each(nodes, start)
            while time.monotonic() < deadline:
                if self._hold:
                    self._hold.renew()
                polled = zip(nodes, each(nodes, lambda node: node.call(unit.outcome, 0.5)), strict=True)
                ended = {node: outcome for node, outcome in polled if outcome}
                # Ranks that have lost a peer would only wait for it. Of the engine's, only the first passes.
                hopeless = check != BACKEND and any(found["state"] != "passed" for found in ended.values())
                if hopeless or len(ended) == (1 if check == ENGINE else len(nodes)):
                    return ended
        finally:
            each(nodes, lambda node: node.call(unit.stop))
        silence = Outcome(state="failed", text=f"no result in {limit:g} s", backend=None)
        return dict.fromkeys(nodes, silence) | ended

    def _failure(self, check: str, reasons: Mapping[Node, str]) -> SparkfleetError:
        effect = "after the drain" if self._hold else "so nothing was switched"
        lines = [f"Release {self.launch['release']} fails the check {check}, {effect}."]
        for reason, nodes in grouped(reasons.items()).items():
            lines.append(f"{names(nodes)}: {reason}.")
            if excerpt := nodes[0].call(unit.excerpt, check, self.launch):
                lines.append(f"{nodes[0].name}'s {excerpt}")
        if check == ENGINE:
            lines += self._errors_beside(reasons)
        if check == FLAGS:
            own = "sparkfleet_engine_args"
            if profile := self.cluster.profile:
                own += f", in the inventory and in {profile.place},"
            lines.append(f"Flags come from {own} and from {self.cluster.stack.engine_files}.")
        lines.append(f"If the check is wrong about your hosts, add {check} to sparkfleet_skip_checks.")
        return SparkfleetError("\n".join(lines))

    def _errors_beside(self, failed: Collection[Node]) -> Iterator[str]:
        """A later stage of a pipeline may outlive its own error, while rank 0 dies of it."""
        others = [node for node in self.cluster.nodes if node not in failed]
        errors = each(others, lambda node: node.call(unit.first_error, ENGINE, self.launch))
        found = [(node, error) for node, error in zip(others, errors, strict=True) if error]
        for error, nodes in grouped(found).items():
            yield f"The first error on {names(nodes)}: {error}."

    def _refuse_a_mix(self, outcomes: Mapping[Node, Outcome]) -> None:
        """Ranks must agree on CUDA graphs, or they would not make the same collective calls."""
        chosen: dict[Node, str | None] = {node: found["backend"] for node, found in self.surveys.items()}
        chosen |= {node: found["backend"] for node, found in outcomes.items()}
        slow = [node for node, backend in chosen.items() if backend in _GRAPHLESS]
        if self.cluster.stack.device == "cuda" and 0 < len(slow) < len(chosen):
            reason = "unlike the others, only linear passes{}. Mend that, or set sparkfleet_backend to linear"
            details = {node: f" ({outcomes[node]['text']})" if node in outcomes else "" for node in slow}
            raise self._failure(BACKEND, {node: reason.format(text) for node, text in details.items()})


def _fallbacks(wished: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Every subset, the largest first. Alone, 8 bits save more bytes than drafting, and so come before it."""
    ranked = sorted(wished, key=lambda name: name != speedups.EIGHT_BITS)
    for size in range(len(ranked), -1, -1):
        for subset in combinations(ranked, size):
            yield tuple(name for name in wished if name in subset)


def _reasons(outcomes: Mapping[Node, Outcome]) -> dict[Node, str]:
    return {node: found["text"] for node, found in outcomes.items() if found["state"] == "failed"}
