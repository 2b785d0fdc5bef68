"""One cluster's ConnectX links, as they are now."""

import secrets
from functools import cached_property
from ipaddress import IPv4Interface

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Network
from sparkfleet.fabric import addressing, checks, firewalls, netplan, shapes, topology
from sparkfleet.fabric.addressing import Addressing, Assignment
from sparkfleet.fabric.cabling import PORTS_PER_SOCKET, Cabling
from sparkfleet.release.plan import Problem
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.fabric import arp, probes
from sparkfleet_runtime.node.fabric.addresses import bare
from sparkfleet_runtime.node.fabric.connectx import Port
from sparkfleet_runtime.node.fabric.survey import NetworkSurvey, survey

_LISTEN_SECONDS = (1.5, 6)  # The second try allows for a busy node, or a slow switch.
_ADDRESS_TRIES = 32  # A router may answer for every address.


class Links:
    """Surveys every node once, when it is made. Nothing here changes a node."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.nodes = cluster.nodes
        surveys = each(self.nodes, lambda node: node.call(survey))
        self.surveys = dict(zip(self.nodes, surveys, strict=True))
        self.addresses: Assignment = {node: _cabled_addresses(seen) for node, seen in self.surveys.items()}
        self.network = self.network_with(self.addresses)
        self.block = addressing.block(cluster, self.surveys)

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

    def obstacles(self) -> list[Problem]:
        found: list[Problem] = []
        for node, seen in self.surveys.items():
            found.extend(checks.obstacles(node, seen, self.block))
        return found

    def how_to_replace(self) -> str:
        """The end of a remedy. It says what is in its way, so that no other refusal comes as a surprise."""
        remedy = "have it configured by a deploy to all nodes"
        if not any(netplan.foreign(seen) for seen in self.surveys.values()):
            return remedy
        remedy += " with sparkfleet_fabric_replace: true"
        if obstacles := self.obstacles():
            first = obstacles[0]
            remedy += f". That waits on {first.node}, where {first.message.removesuffix('.')}"
        return remedy

    @property
    def has_newcomer(self) -> bool:
        return len({topology.last_launch(node) for node in self.nodes}) > 1

    def expected_cabling(self) -> Cabling:
        """Takes the cabling from the inventory, or else from how the nodes were last configured."""
        ring = shapes.is_set_to_ring(self.cluster)
        if ring is None:
            most_addresses = max(len(netplan.own_addresses(seen)) for seen in self.surveys.values())
            was_ring = most_addresses > PORTS_PER_SOCKET or self.network.ring
            ring = was_ring and 2 < len(self.nodes) <= shapes.LARGEST_RING
        return Cabling(self.cluster, self.surveys, ring)

    def is_configured(self, node: Node, wanted: dict[str, str]) -> bool:
        """Whether the node has these addresses, on disk and in effect, and from sparkfleet alone."""
        seen = self.surveys[node]
        if netplan.foreign(seen) or seen["own_netplan"] != netplan.render(wanted, seen["network_manager"]):
            return False
        for port in seen["ports"]:
            # A port gets its address only once it has a link.
            if port["name"] in wanted and port["carrier"] and not is_up_at(port, wanted[port["name"]]):
                return False
        return True

    def all_configured(self) -> bool:
        """Whether the nodes have addresses from sparkfleet that make a whole fabric, on any sockets."""
        is_ring = self.network.ring
        if shapes.is_set_to_ring(self.cluster) not in (None, is_ring):
            return False

        is_switch = not is_ring and len(self.nodes) > 2
        for node, seen in self.surveys.items():
            own = netplan.own_addresses(seen)
            if not self.is_configured(node, own):
                return False
            if any(IPv4Interface(address).ip not in self.block for address in own.values()):
                return False
            if is_switch and len(own) > PORTS_PER_SOCKET:
                return False

        for node, following in topology.neighbouring(self.nodes):
            if len(self.network.routes[node.name, following.name]) != PORTS_PER_SOCKET:
                return False
        return True

    def free_addresses(self, cabling: Cabling) -> Assignment:
        """Returns addresses that suit the cabling, and at which no host outside the cluster answers."""
        numbering = Addressing(cabling, self.block)
        taken: set[str] = set()
        for _ in range(_ADDRESS_TRIES):
            assignment = numbering.assignment(taken)
            found = self.strangers(assignment).keys()
            if found <= taken:
                return assignment
            taken |= found
        if "subnet" in self.cluster.settings.skip_checks:
            return numbering.assignment()
        raise SparkfleetError(
            f"Something on {self.cluster.name}'s ConnectX cables answers for every address that was tried in "
            f"{self.block}. Set sparkfleet_fabric_subnet to a free /21, or switch off proxy ARP there. "
            "To take the addresses all the same, add subnet to sparkfleet_skip_checks."
        )

    def strangers(self, assignment: Assignment) -> dict[str, str]:
        """Returns those of the addresses that a host outside the cluster has, each with that host's MAC."""
        members: set[str] = set()
        for seen in self.surveys.values():
            members.update(port["mac"] for port in seen["ports"])

        found = {}
        for holders in each(self.nodes, lambda node: self._ask_who_has(node, assignment)):
            for address, macs in holders.items():
                for mac in set(macs) - members:
                    found[address] = mac
        return found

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
        """What is wrong with the links in use. The first look pings and connects over all of them."""
        found: list[Problem] = []
        for node, seen in self.surveys.items():
            found.extend(checks.ports(node, seen, self.addresses[node], self.how_to_replace()))
        if not self.can_ping:
            return found

        with_small_mtu = {problem.node for problem in found if problem.node and problem.check == "mtu"}
        answering = {}
        for node, echoes in zip(self.nodes, each(self.nodes, self._ping_from), strict=True):
            found.extend(checks.echoes(node, echoes, with_small_mtu))
            answering[node] = [target for target, echo in echoes.items() if echo != "none"]
        if any(answering.values()):
            found.extend(firewalls.problems(answering))
        return found

    def _ping_from(self, node: Node) -> dict[checks.Target, probes.Echo]:
        targets = list(checks.targets(node, self.addresses, self.network))
        pings = [probes.Ping(source=source, address=address) for _, source, address in targets]
        return dict(zip(targets, node.call(probes.ping, pings), strict=True))

    def _ask_who_has(self, node: Node, assignment: Assignment) -> dict[str, list[str]]:
        """A node asks for its peers' addresses too, since their ports may be off."""
        planned: list[str] = []
        for own in assignment.values():
            planned.extend(own.values())

        questions = {}
        for port in self.surveys[node]["ports"]:
            if port["carrier"] and port["name"] in assignment[node]:
                subnet = IPv4Interface(assignment[node][port["name"]]).network
                questions[port["name"]] = [bare(a) for a in planned if IPv4Interface(a).ip in subnet]
        return node.call(arp.who_has, questions) if questions else {}

    def _listen(self, seconds: float) -> Cabling:
        # The token tells our broadcasts from those of another cluster on the same switch.
        token = secrets.token_hex(8)

        def listen(node: Node) -> dict[str, list[probes.Sender]]:
            cabled = {port["name"]: port["socket"] for port in self.surveys[node]["ports"] if port["carrier"]}
            return node.call(probes.neighbours, cabled, token, node.rank, seconds)

        heard = dict(zip(self.nodes, each(self.nodes, listen), strict=True))
        return Cabling.discovered(self.cluster, self.surveys, heard)


def is_up_at(port: Port, address: str) -> bool:
    return port["addresses"] == [address] and port["mtu"] == probes.MTU


def _cabled_addresses(seen: NetworkSurvey) -> dict[str, str]:
    """Returns the first address of each port that has a link."""
    found = {}
    for port in seen["ports"]:
        if port["carrier"] and port["addresses"]:
            found[port["name"]] = port["addresses"][0]
    return found
