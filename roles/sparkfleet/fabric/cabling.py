"""Where the cables lead, and what is wrong with that.

A ConnectX-7 has two sockets, each for one cable. Linux shows each socket as two ports, called twins.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from ipaddress import IPv4Interface, IPv4Network

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.fabric import shapes
from sparkfleet.fabric.topology import Surveys, misordered
from sparkfleet.release.plan import Problem
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.fabric.probes import Sender
from sparkfleet_runtime.node.fabric.survey import NetworkSurvey

Heard = Mapping[Node, Mapping[str, list[Sender]]]  # For each socket, those at the other end.
Sockets = dict[str, list[str]]  # For each socket, the names of its ports.
Segment = dict[Node, str]  # One cable, or the switch: the socket of each node on it.

PORTS_PER_SOCKET = 2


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
    ring: bool  # A triangle is a ring of three.
    heard: Heard = field(default_factory=dict)

    @classmethod
    def discovered(cls, cluster: Cluster, surveys: Surveys, heard: Heard) -> "Cabling":
        ring = shapes.is_set_to_ring(cluster)
        if ring is None:
            ring = _looks_like_ring(surveys, heard)
        return cls(cluster, surveys, ring, heard)

    @property
    def is_pair(self) -> bool:
        return len(self.cluster.nodes) == 2

    def segments(self) -> list[Segment]:
        """Returns those to use. In a ring, each has the index of the rank that it starts from."""
        if self.ring:
            return self._ring_segments()
        if self.is_pair and (cable := self._cable_of_pair()):
            return [cable]
        return [self._switch_segment()]

    def problems(self) -> Iterator[Problem]:
        return self._ring_problems() if self.ring else self._switch_problems()

    def _ring_segments(self) -> list[Segment]:
        segments: list[Segment] = [{} for _ in self.cluster.nodes]
        for node, survey in self.surveys.items():
            previous, following = self._neighbours(node)
            names = list(sockets(survey))
            # The socket that leads to the following rank comes first.
            names.sort(key=lambda socket: following not in self._heard_on(node, socket))
            for start, socket in zip((node, previous), names, strict=False):
                segments[start.rank][node] = socket
        return segments

    def _cable_of_pair(self) -> Segment | None:
        """Both sockets share the card's two PCIe links, so a second cable adds nothing and is a spare."""
        first, second = self.cluster.nodes
        cables = []
        for socket, senders in sorted(self.heard.get(first, {}).items()):
            for sender in senders:
                cables.append({first: socket, second: sender["socket"]})

        def merit(cable: Segment) -> tuple[bool, int]:
            near, far = (self._subnets_on(node, socket) for node, socket in cable.items())
            return not near.isdisjoint(far), len(near) + len(far)

        return max(cables, key=merit, default=None)

    def _switch_segment(self) -> Segment:
        """One socket is used: the one that hears most nodes, and of equals the one that has addresses."""

        def merit(node: Node, socket: str) -> tuple[int, bool]:
            return len(self._heard_on(node, socket)), bool(self._subnets_on(node, socket))

        segment = {}
        for node, survey in self.surveys.items():
            if names := sockets(survey):
                segment[node] = max(names, key=partial(merit, node))
        return segment

    def _switch_problems(self) -> Iterator[Problem]:
        [segment] = self.segments()
        heard_by = {node: self._heard_on(node, socket) for node, socket in segment.items()}
        # Nobody hears a node that is cut off, so it alone is blamed.
        cut_off = [node for node, others in heard_by.items() if not others]
        suspects = cut_off or list(heard_by)

        for node in suspects:
            unheard = [str(other) for other in heard_by if other is not node and other not in heard_by[node]]
            if not unheard:
                continue
            whom = "no other node" if cut_off else f"nothing from {', '.join(unheard)}"
            remedy = shapes.how_to_cable(self.cluster, ring=False)
            yield Problem(node, "wiring", f"hears {whom} over its ConnectX cable. {remedy}")

    def _ring_problems(self) -> Iterator[Problem]:
        remedy = shapes.how_to_cable(self.cluster, ring=True)
        lacking_a_cable = [node for node, survey in self.surveys.items() if len(sockets(survey)) < 2]
        if lacking_a_cable:
            shape = shapes.name(self.cluster, ring=True)
            message = f"has a link on one ConnectX socket, and a {shape} needs both. {remedy}"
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
        for node, neighbour in gaps:
            yield Problem(node, "wiring", f"has no cable to {neighbour}. {remedy}")

    def _neighbours(self, node: Node) -> tuple[Node, Node]:
        nodes = self.cluster.nodes
        return nodes[node.rank - 1], nodes[(node.rank + 1) % len(nodes)]

    def _heard_on(self, node: Node, *socket_names: str) -> list[Node]:
        """Returns the nodes whose broadcasts arrived on these sockets."""
        ranks: set[int] = set()
        for socket in socket_names:
            senders = self.heard.get(node, {}).get(socket, [])
            ranks.update(sender["rank"] for sender in senders)
        return [other for other in self.cluster.nodes if other.rank in ranks]

    def _subnets_on(self, node: Node, socket: str) -> set[IPv4Network]:
        found: set[IPv4Network] = set()
        for port in self.surveys[node]["ports"]:
            if port["socket"] == socket:
                found.update(IPv4Interface(address).network for address in port["addresses"])
        return found


def _looks_like_ring(surveys: Surveys, heard: Heard) -> bool:
    most_heard = 0
    for by_socket in heard.values():
        for senders in by_socket.values():
            ranks = {sender["rank"] for sender in senders}
            most_heard = max(most_heard, len(ranks))

    # Only a switch lets one socket hear several nodes.
    if len(surveys) == 2 or most_heard > 1:
        return False
    if len(surveys) > shapes.LARGEST_RING and not most_heard:
        return False
    return any(len(sockets(survey)) > 1 for survey in surveys.values())
