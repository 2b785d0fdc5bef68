"""One cluster's status, as data."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from sparkfleet.builds.repair import named
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.cluster.values import Cell, StagedArtifact, StagedRelease
from sparkfleet.release.plan import Change, Problem, Run
from sparkfleet.release.steps import names, problem_lines
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.site import secrets
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.artifacts import store
from sparkfleet_runtime.node.builds import releases
from sparkfleet_runtime.node.serving import control
from sparkfleet_runtime.wording import some

COLUMNS = (
    "kernel",
    "driver",
    "release",
    "patches",
    "artifact",
    "experts",
    "speedups",
    "fusions",
    "fabric",
    "rank",
)
_ALIKE = ("kernel", "driver", "release", "artifact")


@dataclass
class NodeStatus:
    name: str
    values: dict[str, str] = field(default_factory=lambda: dict.fromkeys(COLUMNS, "-"))
    marked: list[str] = field(default_factory=list)  # the columns that are wrong or have drifted
    details: dict[str, str] = field(default_factory=dict)
    log: list[str] = field(default_factory=list)  # of a rank that failed

    def set(self, column: str, text: str, ok: bool = True, detail: str = "") -> None:
        self.values[column] = text
        if not ok and column not in self.marked:
            self.marked.append(column)
        if detail:
            self.details[column] = detail


@dataclass
class Endpoint:
    healthy: bool
    message: str
    first_token_seconds: float | None = None
    tokens_per_second: float | None = None


@dataclass
class ClusterStatus:
    name: str
    nodes: list[NodeStatus]
    endpoint: Endpoint
    problems: list[str]
    drift: list[str]  # what serve.py would do
    drift_checked: bool  # which it is not without the vault

    @property
    def ok(self) -> bool:
        marked = any(node.marked for node in self.nodes)
        return self.endpoint.healthy and not (marked or self.problems or self.drift)


def examine(run: Run, cluster: Cluster) -> ClusterStatus:
    seen = Observed(cluster)
    rows = {row.name: row for row in each(cluster.nodes, lambda node: _row(run, cluster, seen, node))}
    _mark_odd_ones(list(rows.values()))
    for name in cluster.unreachable:
        rows[name] = NodeStatus(name)
        rows[name].set("rank", "unreachable", ok=False)
    problems = [item for item in run.items if isinstance(item, Problem) and not run.skips(item)]
    own = [problem for problem in problems if problem.node in (None, *cluster.nodes)]
    return ClusterStatus(
        name=cluster.name,
        nodes=[rows[name] for name in cluster.members if name in rows],
        endpoint=_endpoint(cluster, seen),
        problems=[*cluster.unreachable.values(), *problem_lines(own)],
        drift=list(_drift(run, cluster)),
        drift_checked=all(other.is_whole for other in run.clusters),
    )


def _row(run: Run, cluster: Cluster, seen: Observed, node: Node) -> NodeStatus:
    row, state = NodeStatus(node.name), seen.surveys[node]["state"]
    row.set("kernel", node.facts["kernel"])
    if deployed := state["trial"] or state["current"]:
        _release(row, node, deployed["release"], run.find(StagedRelease, cluster))
        _artifact(row, node, deployed["artifact"], run.find(StagedArtifact, cluster))
    for cell in run.items:
        if isinstance(cell, Cell) and cell.node is node:
            row.set(cell.column, cell.text, cell.ok, cell.detail)
    _rank(row, seen, node)
    return row


def _release(row: NodeStatus, node: Node, id: str, wanted: StagedRelease | None) -> None:
    found = node.call(releases.inspect, id)
    row.set("release", id, ok=found["complete"] and (not wanted or wanted.id == id))
    applied = sum(patch["verdict"] == "applies" for patch in found["patches"])
    if found["drift"]:
        row.set("patches", f"{len(found['drift'])} edited", False, f"edited: {named(found['drift'])}")
    elif found["complete"]:
        row.set("patches", f"{applied} applied")


def _artifact(row: NodeStatus, node: Node, id: str, wanted: StagedArtifact | None) -> None:
    found = node.call(store.inspect, id)
    ok = found["complete"] and not found["drifted"] and (not wanted or wanted.identify() == id)
    row.set("artifact", id, ok, f"changed: {some(found['drifted'])}" if found["drifted"] else "")


def _rank(row: NodeStatus, seen: Observed, node: Node) -> None:
    own, survey = seen.reports[node], seen.surveys[node]
    blamed = seen.head and seen.phase != "serving" and own.rank in seen.reports[seen.head].culprits
    if survey["running"]:
        doing = seen.phase if seen.head else "running"
    elif survey["state"]["wanted"] == "stopped":
        doing = "stopped"
    else:
        doing = "failed" if blamed or own.pid is not None or own.trouble else "waiting"
    number = node.rank if own.rank is None else own.rank
    row.set("rank", f"{number} {doing}", ok=doing in ("serving", "running"), detail=own.trouble or "")
    if doing == "failed":
        row.log = [secrets.masked(line) for line in node.call(control.log)]


def _mark_odd_ones(rows: list[NodeStatus]) -> None:
    """Marks the values that differ from their column's majority, or all of them if it has none."""
    for column in _ALIKE:
        counts = Counter(row.values[column] for row in rows)
        for row in rows:
            if 2 * counts[row.values[column]] <= len(rows):
                row.set(column, row.values[column], ok=False)


def _endpoint(cluster: Cluster, seen: Observed) -> Endpoint:
    if not seen.active:
        return Endpoint(False, "stopped. deploys/serve.py starts it.")
    if not seen.head:
        return Endpoint(False, "not tried, since rank 0 was not reached.")
    head = seen.reports[seen.head]
    last = f" Last failure: {head.reason}." if head.reason else ""
    if head.phase == "down":
        return Endpoint(False, f"down, and the watchdog gave up.{last} Mend that and run deploys/serve.py.")
    if head.phase != "serving":
        return Endpoint(
            False, f"waiting for {head.waiting_for}.{last}" if head.waiting_for else f"starting.{last}"
        )
    try:
        speed = seen.head.call(control.speed, seen.active, cluster.settings.hang_timeout)
    except SparkfleetError as error:
        return Endpoint(False, f"no completion: {error}")
    return Endpoint(True, f"healthy.{last}", **speed)


def _drift(run: Run, cluster: Cluster) -> Iterator[str]:
    shared: dict[str, list[Node]] = {}
    for change in run.items:
        if isinstance(change, Change):
            shared.setdefault(change.summary, []).extend(
                node for node in change.nodes if node in cluster.nodes
            )
    return (f"{names(nodes)}: {summary}" for summary, nodes in shared.items() if nodes)
