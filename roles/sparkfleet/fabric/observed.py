"""One cluster's ConnectX links, as they are now."""

import secrets
from functools import cached_property

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Network
from sparkfleet.fabric import checks, netplan, topology
from sparkfleet.fabric.cabling import PORTS_PER_SOCKET, Assignment, Cabling
from sparkfleet.release.plan import Problem
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node.fabric import probes
from sparkfleet_runtime.node.fabric.survey import NetworkSurvey, survey

_LISTEN_SECONDS = (1.5, 6)  # The second try allows for a busy node, or a slow switch.


class Links:
    """Surveys every node once, when it is made. Nothing here changes a node."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.nodes = cluster.nodes
        surveys = each(self.nodes, lambda node: node.call(survey))
        self.surveys = dict(zip(self.nodes, surveys, strict=True))
        self.addresses: Assignment = {node: _cabled_addresses(seen) for node, seen in self.surveys.items()}
        self.network = self.network_with(self.addresses)

    def network_with(self, assignment: Assignment) -> Network:
        """Works out the network that the nodes would have with these addresses."""
        addresses = {node: own.values() for node, own in assignment.items()}
        return topology.network(self.cluster, addresses, self.surveys)

    @property
    def has_connectx(self) -> bool:
        return any(seen["ports"] for seen in self.surveys.values())

    @property
    def ports_off(self) -> dict[Node, list[str]]:
        """Plain Ubuntu leaves the ports switched off, and then they do not show their cables."""
        found: dict[Node, list[str]] = {}
        for node, seen in self.surveys.items():
            for port in seen["ports"]:
                if not port["up"]:
                    found.setdefault(node, []).append(port["name"])
        return found

    @property
    def can_ping(self) -> bool:
        return not any("iputils-ping" in seen["missing_packages"] for seen in self.surveys.values())

    def missing_cables(self) -> list[Problem]:
        found: list[Problem] = []
        for node, seen in self.surveys.items():
            found.extend(checks.cables(node, seen))
        return found

    def expected_cabling(self) -> Cabling:
        """Takes the cabling from the inventory, or else from how the nodes were last configured."""
        setting = self.cluster.settings.fabric
        if setting != "auto":
            return Cabling(self.cluster, self.surveys, ring=setting == "ring")
        most_addresses = max(len(netplan.own_addresses(seen)) for seen in self.surveys.values())
        uses_both_sockets = most_addresses > PORTS_PER_SOCKET
        return Cabling(self.cluster, self.surveys, ring=uses_both_sockets or self.network.ring)

    def is_configured(self, node: Node, wanted: dict[str, str]) -> bool:
        """Whether the node has these addresses, on disk and in effect, and from sparkfleet alone."""
        seen = self.surveys[node]
        return (
            self.addresses[node] == wanted
            and seen["own_netplan"] == netplan.render(wanted, seen["network_manager"])
            and all(port["mtu"] == probes.MTU for port in seen["ports"] if port["name"] in wanted)
            and not netplan.foreign(seen)
        )

    def all_configured(self) -> bool:
        """Whether each node has its addresses. Any socket may hold them, since that follows the cables."""
        for node, wanted in self.expected_cabling().assignment().items():
            present = self.addresses[node]
            if not self.is_configured(node, present):
                return False
            if set(present.values()) != set(wanted.values()):
                return False
        return True

    def discover_cabling(self) -> Cabling:
        """Finds where the cables lead, from the broadcasts that each port hears."""
        for seconds in _LISTEN_SECONDS:
            cabling = self._listen(seconds)
            missed_a_node = any(problem.check == "wiring" and problem.node for problem in cabling.problems())
            if not missed_a_node:
                break
        return cabling

    @cached_property
    def faults(self) -> list[Problem]:
        """What is wrong with the links in use. The first look pings over all of them."""
        found: list[Problem] = []
        for node, seen in self.surveys.items():
            found.extend(checks.ports(node, seen, self.addresses[node]))
        if not self.can_ping:
            return found

        with_small_mtu = {problem.node for problem in found if problem.node and problem.check == "mtu"}
        for problems in each(self.nodes, lambda node: self._ping_from(node, with_small_mtu)):
            found.extend(problems)
        return found

    def _ping_from(self, node: Node, with_small_mtu: set[Node]) -> list[Problem]:
        targets = list(checks.targets(node, self.addresses, self.network))
        pings = [probes.Ping(source=source, address=address) for _, source, address in targets]
        echoes = node.call(probes.ping, pings)
        results = dict(zip(targets, echoes, strict=True))
        return list(checks.echoes(node, results, with_small_mtu))

    def _listen(self, seconds: float) -> Cabling:
        # The token tells our broadcasts from those of another cluster on the same switch.
        token = secrets.token_hex(8)

        def listen(node: Node) -> dict[str, list[int]]:
            names = [port["name"] for port in self.surveys[node]["ports"] if port["carrier"]]
            return node.call(probes.neighbours, names, token, node.rank, seconds)

        heard = dict(zip(self.nodes, each(self.nodes, listen), strict=True))
        return Cabling.discovered(self.cluster, self.surveys, heard)


def _cabled_addresses(seen: NetworkSurvey) -> dict[str, str]:
    """Returns the first address of each port that has a link."""
    found = {}
    for port in seen["ports"]:
        if port["carrier"] and port["addresses"]:
            found[port["name"]] = port["addresses"][0]
    return found
