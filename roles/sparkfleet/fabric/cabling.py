"""From where the cables lead to the address that each port should have.

A ConnectX-7 has two sockets, each for one cable. Linux shows each socket as two ports, called twins.
"""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.fabric.topology import Surveys, misordered
from sparkfleet.release.plan import Problem
from sparkfleet.remote.node import Node
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.node.fabric.survey import NetworkSurvey

Heard = Mapping[Node, Mapping[str, list[int]]]  # For each port, the ranks at the other end.
Sockets = dict[str, list[str]]  # For each socket, the names of its ports.
Assignment = dict[Node, dict[str, str]]  # For each port, an address with its prefix length.

PORTS_PER_SOCKET = 2
_FIRST_BLOCK = IPv4Address("10.192.0.0")
_BLOCKS = 512
_BLOCK_PREFIX = 21
_BLOCK_SIZE = 2 ** (32 - _BLOCK_PREFIX)


def block(settings: Settings) -> IPv4Network:
    """Returns the fabric's addresses. By default the cluster's name picks them, to keep clusters apart."""
    if settings.fabric_subnet:
        start = settings.fabric_subnet.network_address
    else:
        number = zlib.crc32(settings.cluster.encode()) % _BLOCKS
        start = _FIRST_BLOCK + number * _BLOCK_SIZE
    return IPv4Network((start, _BLOCK_PREFIX))


def sockets(survey: NetworkSurvey) -> Sockets:
    """Returns the sockets that have a cable, and those that are switched off and so may have one."""
    found: Sockets = {}
    for port in survey["ports"]:
        if port["carrier"] or not port["up"]:
            found.setdefault(port["socket"], []).append(port["name"])
    return dict(sorted(found.items()))


@dataclass
class Cabling:
    """Where each socket leads. If nothing was heard, socket p0 leads to the switch or to the next rank."""

    cluster: Cluster
    surveys: Surveys
    ring: bool
    heard: Heard = field(default_factory=dict)

    @classmethod
    def discovered(cls, cluster: Cluster, surveys: Surveys, heard: Heard) -> "Cabling":
        if cluster.settings.fabric == "auto":
            ring = _looks_like_ring(surveys, heard)
        else:
            ring = cluster.settings.fabric == "ring"
        return cls(cluster, surveys, ring, heard)

    def assignment(self) -> Assignment:
        return {node: self._addresses_of(node) for node in self.surveys}

    def problems(self) -> Iterator[Problem]:
        return self._ring_problems() if self.ring else self._switch_problems()

    def _addresses_of(self, node: Node) -> dict[str, str]:
        """Each twin of each cable has a /24 of its own, in which rank 0 is host 1."""
        start = block(self.cluster.settings).network_address
        addresses = {}
        for cable, socket in self._socket_by_cable(node).items():
            ports = sockets(self.surveys[node])[socket]
            for twin, port in enumerate(ports[:PORTS_PER_SOCKET]):
                subnet = PORTS_PER_SOCKET * cable + twin
                address = start + 256 * subnet + node.rank + 1
                addresses[port] = f"{address}/24"
        return addresses

    def _socket_by_cable(self, node: Node) -> dict[int, str]:
        """A switch counts as cable 0. On a ring, a cable has the number of the rank that it starts from."""
        names = list(sockets(self.surveys[node]))
        if self.ring:
            previous, following = self._neighbours(node)
            # The socket that leads to the following rank comes first.
            names.sort(key=lambda socket: following not in self._heard_on(node, socket))
            return dict(zip((node.rank, previous.rank), names, strict=False))

        # One socket is used: the one that hears most nodes, and of equals the one that has addresses.
        in_use = {port["socket"] for port in self.surveys[node]["ports"] if port["addresses"]}
        names.sort(key=lambda socket: (-len(self._heard_on(node, socket)), socket not in in_use))
        return dict(enumerate(names[:1]))

    def _switch_problems(self) -> Iterator[Problem]:
        heard_by = {}
        for node in self.surveys:
            heard_by[node] = self._heard_on(node, *self._socket_by_cable(node).values())
        # Nobody hears a node that is cut off, so it alone is blamed.
        cut_off = [node for node, others in heard_by.items() if not others]
        suspects = cut_off or list(heard_by)

        for node in suspects:
            unheard = [str(other) for other in heard_by if other is not node and other not in heard_by[node]]
            if not unheard:
                continue
            whom = "no other node" if cut_off else f"nothing from {', '.join(unheard)}"
            remedy = "Cable all four to one switch, with their ports in one bridge and VLAN."
            yield Problem(node, "wiring", f"hears {whom} over its ConnectX cable. {remedy}")

    def _ring_problems(self) -> Iterator[Problem]:
        lacking_a_cable = [node for node, survey in self.surveys.items() if len(sockets(survey)) < 2]
        if lacking_a_cable:
            message = "has a link on one ConnectX socket, and a ring needs both. Check the cable."
            for node in lacking_a_cable:
                yield Problem(node, "cable", message)
            return

        joined = set()
        gaps = []
        for node, survey in self.surveys.items():
            heard = self._heard_on(node, *sockets(survey))
            for other in heard:
                joined.add((node, other))
            for neighbour in self._neighbours(node):
                if neighbour not in heard:
                    gaps.append((node, neighbour))
        if not gaps:
            return

        advice = misordered(self.cluster.nodes, joined)
        if advice:
            yield Problem(None, "wiring", advice)
            return
        remedy = "Cable each rank to the next, and the last to rank 0."
        for node, neighbour in gaps:
            yield Problem(node, "wiring", f"has no cable to {neighbour}. {remedy}")

    def _neighbours(self, node: Node) -> tuple[Node, Node]:
        nodes = self.cluster.nodes
        return nodes[node.rank - 1], nodes[(node.rank + 1) % len(nodes)]

    def _heard_on(self, node: Node, *socket_names: str) -> list[Node]:
        """Returns the nodes whose broadcasts arrived on these sockets."""
        ranks_by_port = self.heard.get(node, {})
        ranks: set[int] = set()
        for socket in socket_names:
            for port in sockets(self.surveys[node])[socket]:
                ranks.update(ranks_by_port.get(port, []))
        return [other for other in self.cluster.nodes if other.rank in ranks]


def _looks_like_ring(surveys: Surveys, heard: Heard) -> bool:
    for ranks_by_port in heard.values():
        # Only a switch lets one port hear several nodes.
        if any(len(ranks) > 1 for ranks in ranks_by_port.values()):
            return False
    return any(len(sockets(survey)) > 1 for survey in surveys.values())
