"""From where the cables lead to the address that each port should have."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Network

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.fabric.topology import Surveys, misordered
from sparkfleet.release.plan import Problem
from sparkfleet.remote.node import Node
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.node.fabric.survey import Survey

Heard = Mapping[Node, Mapping[str, list[int]]]  # by port, the ranks at the other end
Sockets = dict[str, list[str]]  # each one's twins
Assignment = dict[Node, dict[str, str]]  # by port, an address with its prefix length
TWINS = 2


def block(settings: Settings) -> IPv4Network:
    """By the cluster's name, so that clusters on one switch keep apart."""
    number = zlib.crc32(settings.cluster.encode()) % 512
    start = (settings.fabric_subnet or IPv4Network((0x0AC00000 + (number << 11), 21))).network_address
    return IPv4Network((start, 21))


def sockets(survey: Survey) -> Sockets:
    """Those with a cable, and those that are switched off and may have one."""
    found: Sockets = {}
    for port in survey["ports"]:
        if port["carrier"] or not port["up"]:
            found.setdefault(port["socket"], []).append(port["name"])
    return dict(sorted(found.items()))


@dataclass
class Cabling:
    """Where nothing was heard it assumes the usual: socket p0 leads to the switch, or to the next rank."""

    cluster: Cluster
    surveys: Surveys
    ring: bool
    heard: Heard = field(default_factory=dict)

    @classmethod
    def discovered(cls, cluster: Cluster, surveys: Surveys, heard: Heard) -> "Cabling":
        crowded = any(len(ranks) > 1 for ports in heard.values() for ranks in ports.values())
        looks_like_ring = not crowded and any(len(sockets(survey)) > 1 for survey in surveys.values())
        kind = cluster.settings.fabric
        return cls(cluster, surveys, looks_like_ring if kind == "auto" else kind == "ring", heard)

    def assignment(self) -> Assignment:
        """Each twin of each cable has a /24, in which a node's number is its rank and one."""
        start = block(self.cluster.settings).network_address
        return {
            node: {
                port: f"{start + 256 * (TWINS * cable + twin) + node.rank + 1}/24"
                for cable, socket in self._cables(node).items()
                for twin, port in enumerate(sockets(survey)[socket][:TWINS])
            }
            for node, survey in self.surveys.items()
        }

    def problems(self) -> Iterator[Problem]:
        return self._ring_problems() if self.ring else self._switch_problems()

    def _cables(self, node: Node) -> dict[int, str]:
        """The socket of each. On a ring, a cable has the number of the rank that it starts from."""
        names = list(sockets(self.surveys[node]))
        if not self.ring:
            used = {port["socket"] for port in self.surveys[node]["ports"] if port["addresses"]}
            names.sort(key=lambda socket: (-len(self._hears(node, socket)), socket not in used))
            return dict(enumerate(names[:1]))
        before, after = self._neighbours(node)
        names.sort(key=lambda socket: after not in self._hears(node, socket))
        return dict(zip((node.rank, before.rank), names, strict=False))

    def _switch_problems(self) -> Iterator[Problem]:
        reached = {node: self._hears(node, *self._cables(node).values()) for node in self.surveys}
        alone = [node for node, others in reached.items() if not others]
        for node in alone or reached:
            if silent := [other for other in reached if other not in (node, *reached[node])]:
                whom = "no other node" if alone else f"nothing from {', '.join(map(str, silent))}"
                remedy = "Cable all four to one switch, with their ports in one bridge and VLAN."
                yield Problem(node, "wiring", f"hears {whom} over its ConnectX cable. {remedy}")

    def _ring_problems(self) -> Iterator[Problem]:
        if short := [node for node, survey in self.surveys.items() if len(sockets(survey)) < 2]:
            message = "has a link on one ConnectX socket, and a ring needs both. Check the cable."
            yield from (Problem(node, "cable", message) for node in short)
            return
        joined = {(a, b) for a, s in self.surveys.items() for b in self._hears(a, *sockets(s))}
        gaps = [(a, b) for a in self.surveys for b in self._neighbours(a) if (a, b) not in joined]
        if gaps and (advice := misordered(self.cluster.nodes, joined)):
            yield Problem(None, "wiring", advice)
            return
        for node, other in gaps:
            yield Problem(
                node,
                "wiring",
                f"has no cable to {other}. Cable each rank to the next, and the last to rank 0.",
            )

    def _neighbours(self, node: Node) -> tuple[Node, Node]:
        nodes = self.cluster.nodes
        return nodes[node.rank - 1], nodes[(node.rank + 1) % len(nodes)]

    def _hears(self, node: Node, *names: str) -> list[Node]:
        ports = [port for socket in names for port in sockets(self.surveys[node])[socket]]
        ranks = {rank for port in ports for rank in self.heard.get(node, {}).get(port, ())}
        return [other for other in self.cluster.nodes if other.rank in ranks]
