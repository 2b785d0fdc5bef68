"""One cluster's status, as data."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from sparkfleet.builds.repair import named
from sparkfleet.cluster import health
from sparkfleet.cluster.certificate import certificate_troubles
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.described import Described
from sparkfleet.cluster.health import Health
from sparkfleet.cluster.observed import Observed
from sparkfleet.cluster.values import Cell, StagedArtifact, StagedRelease
from sparkfleet.release.plan import Change, Problem, Run
from sparkfleet.release.steps import names, problem_lines
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.site import secrets
from sparkfleet.site.access import OPTIONAL_SECRETS
from sparkfleet.site.wording import PREFIX
from sparkfleet.status.history import Entry, entries
from sparkfleet.status.lost import drop_lost
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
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
_SPEED_SECONDS = 5
_ALIKE = ("kernel", "driver", "release", "artifact")


@dataclass
class NodeStatus:
    name: str
    values: dict[str, str] = field(default_factory=lambda: dict.fromkeys(COLUMNS, "-"))
    names: dict[str, str] = field(default_factory=dict)  # for the columns whose values are ids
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
class Launched:
    """The launch that was proved last."""

    served_name: str
    model: str
    model_source: str | None  # which an older sparkfleet did not record
    versions: dict[str, str]
    patches: list[str]
    release: str
    artifact: str


@dataclass
class ClusterStatus:
    name: str
    profile: str | None  # of the launch that is on record
    nodes: list[NodeStatus]
    endpoint: Endpoint
    problems: list[str]
    drift: list[str]  # what serve.py would do
    drift_checked: bool  # which it is not without the vault, or without the profile's file
    unchecked: list[str]  # the secret settings and the roles that were left out all the same
    last_switch: str | None  # what the nodes have made of one that a deploy left behind
    launch: Launched | None
    history: list[Entry]

    @property
    def ok(self) -> bool:
        marked = any(node.marked for node in self.nodes)
        return self.endpoint.healthy and not (marked or self.problems or self.drift)


def examine(run: Run, cluster: Cluster) -> ClusterStatus:
    """A node that dies meanwhile gets a row, like one that was never reached."""
    while True:
        try:
            return _examine(run, cluster)
        except SparkfleetError:
            if not drop_lost(cluster):
                raise


def _examine(run: Run, cluster: Cluster) -> ClusterStatus:
    seen = Observed(cluster)
    found = run.find(Health, cluster)
    if not found and seen.head and seen.active and seen.phase == "serving":
        found = health.examine(cluster, seen.head, seen.reports, seen.active, run.sleep)
        if not found.answers:
            # That took some seconds, in which the watchdog may have acted.
            seen = Observed(cluster)
    frozen = found.frozen if found else []
    rows = {row.name: row for row in each(cluster.nodes, lambda node: _row(run, seen, node, frozen))}
    _mark_odd_ones(list(rows.values()))
    for name in cluster.unreachable:
        rows[name] = NodeStatus(name)
        rows[name].set("rank", "unreachable", ok=False)
    problems = [item for item in run.items if isinstance(item, Problem) and not run.skips(item)]
    own = [problem for problem in problems if problem.node in (None, *cluster.nodes)]
    current = seen.state["current"]
    return ClusterStatus(
        name=cluster.name,
        profile=current.get("profile") if current else None,
        nodes=[rows[name] for name in cluster.members if name in rows],
        endpoint=_endpoint(seen, found),
        problems=[
            *cluster.unreachable.values(),
            *_troubles(seen),
            *certificate_troubles(seen),
            *problem_lines(own),
        ],
        drift=list(_drift(run, cluster)),
        drift_checked=all(other.is_whole for other in run.clusters),
        unchecked=[*(PREFIX + name for name in sorted(cluster.unknown & OPTIONAL_SECRETS)), *run.unchecked],
        last_switch=seen.story(),
        launch=_launched(seen.described(current)) if current else None,
        history=entries(seen),
    )


def _launched(described: Described) -> Launched:
    return Launched(
        served_name=described.launch["served_name"],
        model=described.model,
        model_source=described.label.get("model_source"),
        versions=described.label["sources"],
        patches=list(described.label["patches"]),
        release=described.launch["release"],
        artifact=described.launch["artifact"],
    )


def _troubles(seen: Observed) -> Iterator[str]:
    if mistake := seen.cluster.profile_mistake:
        yield from mistake.splitlines()
    for node, survey in seen.surveys.items():
        for damage in survey["damage"]:
            yield f"{node}: {damage}. deploys/serve.py mends it."
        if seen.stored["serial"] and not (survey["state"]["serial"] or survey["damage"]):
            yield f"{node}: it is new, or its state is lost. deploys/serve.py restores that."
        if node in seen.strangers:
            yield f"{node}: its state is not that of {seen.cluster.name}. deploys/serve.py makes it join."
        if warning := survey["watch"]["warning"]:
            yield f"{node}: {warning}"


def _row(run: Run, seen: Observed, node: Node, frozen: list[int]) -> NodeStatus:
    row, cluster = NodeStatus(node.name), seen.cluster
    row.set("kernel", node.facts["kernel"])
    taken_up = state.find(
        seen.surveys[node]["state"] if node in seen.strangers else seen.stored, seen.reports[node]["token"]
    )
    if deployed := taken_up or seen.state["trial"] or seen.state["current"]:
        _release(row, node, deployed["release"], run.find(StagedRelease, cluster))
        _artifact(row, node, deployed["artifact"], run.find(StagedArtifact, cluster))
        described = seen.described(deployed)
        row.names = {"release": described.engine, "artifact": described.model}
    for cell in run.items:
        if isinstance(cell, Cell) and cell.node is node:
            row.set(cell.column, cell.text, cell.ok, cell.detail)
    _rank(row, seen, node, frozen)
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


def _rank(row: NodeStatus, seen: Observed, node: Node, frozen: list[int]) -> None:
    own, survey = seen.reports[node], seen.surveys[node]
    blamed = seen.head and seen.phase != "serving" and own["rank"] in seen.reports[seen.head]["culprits"]
    if survey["running"] and own["rank"] in frozen and seen.phase == "serving":
        doing = "frozen"
    elif survey["running"]:
        doing = seen.phase if seen.head and seen.active else "running"
    elif not seen.active:
        doing = "stopped"
    else:
        doing = "failed" if blamed or own["trouble"] else "waiting"
    number = node.rank if own["rank"] is None else own["rank"]
    detail = own["obstacle"] or own["trouble"] or ""
    row.set("rank", f"{number} {doing}", ok=doing in ("serving", "running") and not detail, detail=detail)
    if doing == "failed":
        row.log = _log(node, own["token"])
    elif seen.verdict and own["rank"] in seen.verdict["culprits"]:
        row.log = _log(node, seen.verdict["token"])


def _log(node: Node, token: str | None) -> list[str]:
    return [secrets.masked(line) for line in node.call(control.log, token)]


def _mark_odd_ones(rows: list[NodeStatus]) -> None:
    """Marks the values that differ from their column's majority, or all of them if it has none."""
    for column in _ALIKE:
        counts = Counter(row.values[column] for row in rows)
        for row in rows:
            if 2 * counts[row.values[column]] <= len(rows):
                row.set(column, row.values[column], ok=False)


def _endpoint(seen: Observed, found: Health | None) -> Endpoint:
    if not seen.active:
        return Endpoint(False, _why_inactive(seen))
    if not seen.head and seen.cluster.complete:
        address = seen.active["addresses"][0]
        if address in seen.unplaced(seen.active):
            cause = f"no host of the inventory has {address}, the address of rank 0"
            return Endpoint(False, f"not tried, since {cause}. Run deploys/serve.py.")
        return Endpoint(False, "not tried, since rank 0 has no watchdog at work. Run deploys/serve.py.")
    if not seen.head:
        return Endpoint(False, "not tried, since rank 0 was not reached.")
    head = seen.reports[seen.head]
    last = f" Last failure: {head['reason']}." if head["reason"] else ""
    if seen.phase == "down":
        remedy = "Mend that, and run deploys/restart.py or deploys/serve.py."
        return Endpoint(False, f"down, and the watchdog gave up.{last} {remedy}")
    if seen.phase != "serving" or not found:
        doing = f"waiting for {head['waiting_for']}" if head["waiting_for"] else "starting"
        return Endpoint(False, f"{doing}.{last}")
    if found.answers:
        # Clients may have taken every slot since, which is no illness.
        with suppress(SparkfleetError):
            speed = seen.head.call(control.speed, seen.active, _SPEED_SECONDS)
            return Endpoint(True, f"{found.message}.{last}", **speed)
    return Endpoint(found.works, f"{found.message}.{last}")


def _why_inactive(seen: Observed) -> str:
    if not seen.surveys:
        return "not tried, since no host was reached."
    for survey in seen.surveys.values():
        if (other := survey["other_root"]) and not other["is_stopped"]:
            return f"not tried, since it runs from {other['path']} and not from sparkfleet_root."
    if any(survey["running"] for survey in seen.surveys.values()):
        return "stopped on record, though ranks still run. Run deploys/serve.py or deploys/stop.py."
    return "stopped. deploys/serve.py starts it."


def _drift(run: Run, cluster: Cluster) -> Iterator[str]:
    shared: dict[str, list[Node]] = {}
    for change in run.items:
        if isinstance(change, Change):
            shared.setdefault(change.summary, []).extend(
                node for node in change.nodes if node in cluster.nodes
            )
    return (f"{names(nodes)}: {summary}" for summary, nodes in shared.items() if nodes)
