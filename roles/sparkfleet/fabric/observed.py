"""One cluster's ConnectX links, as they are now."""

import secrets
from functools import cached_property

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Network
from sparkfleet.fabric import checks, netplan, topology
from sparkfleet.fabric.cabling import TWINS, Assignment, Cabling
from sparkfleet.release.plan import Problem
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node.fabric import probes, survey

_LISTEN_SECONDS = (1.5, 6)  # the second try allows for a busy node, or a slow switch


class Links:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.nodes = cluster, cluster.nodes
        self.surveys = dict(zip(self.nodes, each(self.nodes, lambda n: n.call(survey.survey)), strict=True))
        self.live: Assignment = {
            node: {p["name"]: p["addresses"][0] for p in seen["ports"] if p["carrier"] and p["addresses"]}
            for node, seen in self.surveys.items()
        }
        self.network = self.network_of(self.live)

    def network_of(self, assignment: Assignment) -> Network:
        addresses = {node: own.values() for node, own in assignment.items()}
        return topology.network(self.cluster, addresses, self.surveys)

    @property
    def dark(self) -> dict[Node, list[str]]:
        """Ports that are switched off, as plain Ubuntu leaves them, and so do not show their cables."""
        found = {
            node: [p["name"] for p in seen["ports"] if not p["up"]] for node, seen in self.surveys.items()
        }
        return {node: names for node, names in found.items() if names}

    @property
    def can_ping(self) -> bool:
        return not any("iputils-ping" in seen["missing_packages"] for seen in self.surveys.values())

    def assumed(self) -> Cabling:
        """As the inventory says, or else as the nodes were last configured."""
        kind = self.cluster.settings.fabric
        both = any(len(netplan.own_addresses(seen)) > TWINS for seen in self.surveys.values())
        ring = (both or self.network.ring) if kind == "auto" else kind == "ring"
        return Cabling(self.cluster, self.surveys, ring)

    def has(self, node: Node, wanted: dict[str, str]) -> bool:
        """Whether the node is configured so, by us alone, on disk and in effect."""
        seen = self.surveys[node]
        return (
            self.live[node] == wanted
            and seen["own_netplan"] == netplan.render(wanted, seen["network_manager"])
            and all(port["mtu"] == probes.MTU for port in seen["ports"] if port["name"] in wanted)
            and not netplan.foreign(seen)
        )

    def are_settled(self) -> bool:
        """Whether each node has its addresses, on whichever sockets."""
        return all(
            self.has(node, self.live[node]) and set(self.live[node].values()) == set(wanted.values())
            for node, wanted in self.assumed().assignment().items()
        )

    def discover(self) -> Cabling:
        for seconds in _LISTEN_SECONDS:
            cabling = self._listen(seconds)
            if not any(problem.check == "wiring" and problem.node for problem in cabling.problems()):
                break
        return cabling

    @cached_property
    def faults(self) -> list[Problem]:
        found = [p for node, seen in self.surveys.items() for p in checks.ports(node, seen, self.live[node])]
        small = {problem.node for problem in found if problem.node and problem.check == "mtu"}

        def ping(node: Node) -> list[Problem]:
            targets = list(checks.targets(node, self.live, self.network))
            echoes = node.call(probes.ping, [target[1:] for target in targets])
            return list(checks.echoes(node, dict(zip(targets, echoes, strict=True)), small))

        return found + [problem for own in each(self.nodes if self.can_ping else [], ping) for problem in own]

    def _listen(self, seconds: float) -> Cabling:
        token = secrets.token_hex(8)

        def listen(node: Node) -> dict[str, list[int]]:
            names = [port["name"] for port in self.surveys[node]["ports"] if port["carrier"]]
            return node.call(probes.neighbours, names, token, node.rank, seconds)

        heard = dict(zip(self.nodes, each(self.nodes, listen), strict=True))
        return Cabling.discovered(self.cluster, self.surveys, heard)
