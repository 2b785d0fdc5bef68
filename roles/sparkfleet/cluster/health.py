"""Whether ranks that are said to serve do so, found out within seconds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Value
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node.serving import decide, health
from sparkfleet_runtime.node.serving.decide import Doing
from sparkfleet_runtime.node.serving.report import Report
from sparkfleet_runtime.node.state import Launch


@dataclass(frozen=True)
class Health(Value):
    works: bool
    message: str
    answers: bool = False  # at once
    makes_progress: bool = False  # A compile does not count, since it may hide a broken link.
    frozen: list[int] = field(default_factory=list)


def examine(
    cluster: Cluster,
    head: Node,
    reports: Mapping[Node, Report],
    launch: Launch,
    sleep: Callable[[float], None],
) -> Health:
    sign = head.call(health.probe, launch)
    if sign["kind"] == "answers":
        return Health(cluster, True, "healthy", answers=True, makes_progress=True)
    if sign["kind"] == "busy":
        message = "busy: it makes progress, and a new request has to queue"
        return Health(cluster, True, message, makes_progress=True)
    if sign["kind"] == "draining":
        return Health(cluster, False, "draining: a deploy turns new requests away")
    if sign["kind"] == "refuses":
        return Health(cluster, False, f"no completion: {sign['error']}")

    before = _look(reports)
    sleep(1)
    after = _look(reports)
    frozen = decide.frozen_ranks(before, after)
    compiling = [rank for rank, doing in after.items() if doing["compiling"]]
    if compiling and not frozen and cluster.complete:
        return Health(cluster, True, f"busy: rank {compiling[0]} compiles a kernel, and requests wait for it")
    if frozen or cluster.complete:
        cause = decide.name_frozen(frozen)
    else:
        cause = f"{', '.join(cluster.unreachable) or 'a node'} was not reached"
    return Health(cluster, False, f"hung: it makes no progress, and {cause}", frozen=frozen)


def _look(reports: Mapping[Node, Report]) -> dict[int, Doing]:
    nodes = {seen["rank"]: node for node, seen in reports.items() if seen["rank"] is not None}
    looks = each(nodes.values(), lambda node: node.call(health.doing))
    return dict(zip(nodes, looks, strict=True))
