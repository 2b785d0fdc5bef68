"""One cluster's checks: which are due, and running one on its nodes."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

from sparkfleet.checks.small_model import SMALL_MODELS
from sparkfleet.release.agent import Node, each
from sparkfleet.release.launch import launch_of, policy_of
from sparkfleet.release.plan import Cluster, Run
from sparkfleet.release.steps import names
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.checks import stamps, survey, unit
from sparkfleet_runtime.node.checks.stamps import ALL_REDUCE, BACKEND, ENGINE, Outcome
from sparkfleet_runtime.node.state import Launch

_SECONDS = {BACKEND: 900, ALL_REDUCE: 300}  # the engine has sparkfleet_start_timeout
_GRAPHLESS = {"linear", "reference"}


class Trial:
    def __init__(self, run: Run, cluster: Cluster) -> None:
        self.run, self.cluster = run, cluster
        self.model, self.policy = SMALL_MODELS[cluster.stack.device], policy_of(run, cluster)
        serving = launch_of(run, cluster, artifact="")
        self.launch: Launch = serving | {
            "api_host": "127.0.0.1",
            "args": self.model.arguments(serving["args"]),
        }
        found = each(cluster.nodes, lambda node: node.call(survey.survey, self.launch, self.policy))
        self.surveys = dict(zip(cluster.nodes, found, strict=True))

    def takers(self, check: str) -> list[Node]:
        """The backend is each node's own affair. The other checks need all four."""
        willing = [node for node in self.cluster.nodes if check not in node.settings.skip_checks]
        return willing if check == BACKEND or len(willing) == len(self.cluster.members) else []

    def due(self, check: str) -> list[Node]:
        lacking = [node for node in self.takers(check) if check not in self.surveys[node]["passed"]]
        return self.takers(check) if lacking and check != BACKEND else lacking

    def obstacles(self, check: str, nodes: Sequence[Node]) -> dict[Node, str]:
        return {node: why for node in nodes if (why := self.surveys[node]["obstacles"].get(check))}

    def perform(self, check: str, nodes: Sequence[Node]) -> dict[Node, Outcome]:
        """Stamps the nodes if it passes on all, and raises if it fails on any."""
        outcomes = self._outcomes(check, nodes)
        postponed = {node: found for node, found in outcomes.items() if found["state"] == "postponed"}
        failed = {node: found["text"] for node, found in outcomes.items() if found["state"] == "failed"}
        # A rank that gave way takes its peers with it, through no fault of theirs.
        if failed and (check == BACKEND or not postponed):
            raise self._failure(check, failed)
        if postponed:
            return postponed
        if check == BACKEND:
            self._refuse_a_mix(outcomes)
        else:
            outcomes = dict.fromkeys(nodes, outcomes[nodes[0]])
        each(nodes, lambda node: node.call(stamps.record, self.launch, check, outcomes[node]))
        return outcomes

    def _outcomes(self, check: str, nodes: Sequence[Node]) -> dict[Node, Outcome]:
        launch = cast(Launch, {**self.launch, **nodes[0].call(unit.free_ports)})

        def start(node: Node) -> None:
            if check != BACKEND:
                node.call(unit.wall, launch, self.policy)
            node.call(unit.start, check, launch, node.rank, self.model.config(), self.model.prompt_tokens)

        limit = _SECONDS.get(check, self.cluster.settings.start_timeout)
        deadline = time.monotonic() + limit
        ended: dict[Node, Outcome] = {}
        try:
            each(nodes, start)
            while time.monotonic() < deadline:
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
        lines = [f"Release {self.launch['release']} fails the check {check}, so nothing was switched."]
        for reason, nodes in grouped(reasons).items():
            lines.append(f"{names(nodes)}: {reason}.")
            if excerpt := nodes[0].call(unit.excerpt, check):
                lines.append(f"{nodes[0].name}'s {excerpt}")
        lines.append(f"If the check is wrong about your hosts, add {check} to sparkfleet_skip_checks.")
        return SparkfleetError("\n".join(lines))

    def _refuse_a_mix(self, outcomes: Mapping[Node, Outcome]) -> None:
        """Ranks must agree on CUDA graphs, or they would not make the same collective calls."""
        chosen: dict[Node, str | None] = {node: found["backend"] for node, found in self.surveys.items()}
        chosen |= {node: found["backend"] for node, found in outcomes.items()}
        slow = [node for node, backend in chosen.items() if backend in _GRAPHLESS]
        if self.cluster.stack.device == "cuda" and 0 < len(slow) < len(chosen):
            reason = "unlike the others, only linear passes{}. Mend that, or set sparkfleet_backend to linear"
            details = {node: f" ({outcomes[node]['text']})" if node in outcomes else "" for node in slow}
            raise self._failure(BACKEND, {node: reason.format(text) for node, text in details.items()})


def grouped(texts: Mapping[Node, str]) -> dict[str, list[Node]]:
    shared = defaultdict(list)
    for node, text in texts.items():
        shared[text].append(node)
    return shared
