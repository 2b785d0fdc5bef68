"""Asks the nodes. All that is gathered here is still private."""

from dataclasses import dataclass, field
from functools import partial

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cuda.wants import GRUB, PINS
from sparkfleet.fabric import addressing
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.report import host_checks, network
from sparkfleet.report.reach import Fleet
from sparkfleet.status.lost import drop_lost
from sparkfleet_runtime.node.fabric.survey import NetworkSurvey, survey
from sparkfleet_runtime.node.report import hardware, logs, private, stored
from sparkfleet_runtime.node.report.hardware import Hardware
from sparkfleet_runtime.node.report.private import Private
from sparkfleet_runtime.node.report.stored import Stored


@dataclass
class Seen:
    """What one node has answered. None stands for a call that failed."""

    node: Node
    private: Private | None = None
    stored: Stored | None = None
    logs: dict[str, list[str]] | None = None
    units: dict[str, dict[str, str]] | None = None
    network: NetworkSurvey | None = None
    hardware: Hardware | None = None
    cables: dict[str, list[tuple[Node, str]]] = field(default_factory=dict)
    echoes: dict[str, str] = field(default_factory=dict)


@dataclass
class Gathered:
    cluster: Cluster
    seen: dict[str, Seen]  # by host name
    planned: host_checks.Planned
    fabric_subnet: str | None


def gather(fleet: Fleet, cluster: Cluster) -> Gathered:
    nodes = [fleet.agents[name] for name in cluster.members if name in fleet.agents]
    seen = each(nodes, partial(_ask, fleet))
    drop_lost(cluster)

    answering = [one for one in seen if one.node in cluster.nodes]
    surveys = {one.node: one.network for one in answering if one.network}
    cables = network.cables(fleet, surveys)
    echoes = dict(zip(surveys, each(surveys, partial(network.echoes, fleet, surveys)), strict=True))
    for one in seen:
        one.cables = cables.get(one.node, {})
        one.echoes = echoes.get(one.node, {})

    subnet = fleet.attempt("The fabric's subnet", lambda: str(addressing.block(cluster, surveys)))
    return Gathered(cluster, {one.node.name: one for one in seen}, host_checks.plan(fleet, cluster), subnet)


def _ask(fleet: Fleet, node: Node) -> Seen:
    """The driver comes last, since asking it may be what kills a sick host."""
    seen = Seen(node)
    seen.private = fleet.attempt(f"{node.name}'s names", node.action(private.survey))
    seen.stored = fleet.attempt(f"{node.name}'s records", node.action(stored.survey))
    # Without the node's secrets and names, they could not be taken out of its logs.
    if seen.private and seen.stored:
        seen.logs = fleet.attempt(f"{node.name}'s logs", node.action(logs.ends))
    seen.units = fleet.attempt(f"{node.name}'s units", node.action(logs.unit_states))
    seen.network = fleet.attempt(f"{node.name}'s network", node.action(survey))
    look = node.action(hardware.survey, str(node.settings.cuda_home), [GRUB, PINS])
    seen.hardware = fleet.attempt(f"{node.name}'s hardware", look)
    return seen
