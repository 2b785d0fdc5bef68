"""The address that each port should have.

The fabric's /21 holds eight /24s: one for each twin of up to four segments. A node has one host number in
all of them. Nodes and segments keep the numbers that they have, since a launch starts only at its addresses.
"""

import zlib
from collections import Counter
from collections.abc import Collection
from ipaddress import IPv4Address, IPv4Network, ip_address
from itertools import product
from typing import NamedTuple

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.fabric import netplan
from sparkfleet.fabric.cabling import PORTS_PER_SOCKET, Cabling, Segment
from sparkfleet.fabric.topology import Surveys, last_launch
from sparkfleet.remote.node import Node
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.node.fabric.addresses import bare

Assignment = dict[Node, dict[str, str]]  # For each port, an address with its prefix length.

_FIRST_BLOCK = IPv4Address("10.192.0.0")
_BLOCKS = 512
_BLOCK_PREFIX = 21
_BLOCK_SIZE = 2 ** (32 - _BLOCK_PREFIX)
_SEGMENT_NUMBERS = range(4)
_HOST_NUMBERS = range(1, 255)


class Place(NamedTuple):
    """The numbers that a socket's addresses are made from."""

    segment: int
    host: int


def named_block(settings: Settings) -> IPv4Network:
    """Returns the inventory's addresses. By default the cluster's name picks them, to keep clusters apart."""
    if settings.fabric_subnet:
        start = settings.fabric_subnet.network_address
    else:
        number = zlib.crc32(settings.cluster.encode()) % _BLOCKS
        start = _FIRST_BLOCK + number * _BLOCK_SIZE
    return IPv4Network((start, _BLOCK_PREFIX))


def block(cluster: Cluster, surveys: Surveys) -> IPv4Network:
    """Nodes that move to a new cluster together stay in their block, unless the inventory sets one."""
    named = named_block(cluster.settings)
    holders: Counter[IPv4Network] = Counter()
    for survey in surveys.values():
        for address in list(netplan.own_addresses(survey).values())[:1]:
            holders[IPv4Network((bare(address), _BLOCK_PREFIX), strict=False)] += 1

    if cluster.settings.fabric_subnet or named in holders or not holders:
        return named
    [(commonest, count)] = holders.most_common(1)
    return commonest if count > 1 else named


class Addressing:
    def __init__(self, cabling: Cabling, block: IPv4Network) -> None:
        self._cabling = cabling
        self._block = block
        self._nodes = _by_seniority(cabling.cluster.nodes)
        self._held = {node: self._places_in_netplan(node) for node in self._nodes}
        self._segments = self._number_segments(cabling.segments())

    def assignment(self, taken: Collection[str] = ()) -> Assignment:
        """`taken` are the addresses at which hosts outside the cluster answer."""
        hosts = self._number_hosts(taken)
        assignment: Assignment = {}
        for node in self._cabling.cluster.nodes:
            places = self._places(node, hosts[node])
            if self._cabling.is_pair:
                places |= self._spare_places(node, places)
            assignment[node] = self._addresses(node, places)
        return assignment

    def _number_segments(self, segments: list[Segment]) -> dict[int, Segment]:
        """Each takes the number that most of its nodes have, or else its own index."""

        def merit(choice: tuple[int, int]) -> tuple[int, list[bool], bool]:
            index, number = choice
            segment = segments[index]
            holders = sum(number in self._segments_held(node) for node in segment)
            stays_on_its_socket = []
            for node in self._nodes:
                place = self._held[node].get(segment[node]) if node in segment else None
                stays_on_its_socket.append(place is not None and place.segment == number)
            return holders, stays_on_its_socket, number == index

        choices = list(product(range(len(segments)), _SEGMENT_NUMBERS))
        numbers: dict[int, int] = {}
        for index, number in sorted(choices, key=merit, reverse=True):
            if index not in numbers and number not in numbers.values():
                numbers[index] = number
        return {number: segments[index] for index, number in numbers.items()}

    def _number_hosts(self, taken: Collection[str]) -> dict[Node, int]:
        numbers: dict[Node, int] = {}

        def give_first_free(node: Node, candidates: list[int]) -> None:
            for number in candidates:
                addresses = self._addresses(node, self._places(node, number)).values()
                is_taken = any(bare(address) in taken for address in addresses)
                if node not in numbers and number not in numbers.values() and not is_taken:
                    numbers[node] = number

        for node in self._nodes:
            give_first_free(node, [place.host for place in self._held[node].values()])
        for node in self._nodes:
            # It has lost its netplan file, and its record tells what was in it.
            recorded = self._hosts_in_last_launch(node)
            if len(recorded) == len(self._nodes):
                give_first_free(node, [recorded[node.rank]])

        # A node that has left may only be switched off, and would come back with its address.
        used = set()
        for node in self._nodes:
            used.update(self._hosts_in_last_launch(node))
        unused = [number for number in _HOST_NUMBERS if number not in used]
        for node in self._nodes:
            if node.rank + 1 in unused:
                give_first_free(node, [node.rank + 1])
        for node in self._nodes:
            give_first_free(node, unused)
        return numbers

    def _places(self, node: Node, host: int) -> dict[str, Place]:
        """For each socket that the node uses."""
        found = {}
        for number, segment in self._segments.items():
            if node in segment:
                found[segment[node]] = Place(number, host)
        return found

    def _spare_places(self, node: Node, used: dict[str, Place]) -> dict[str, Place]:
        """A pair that was part of a ring keeps all its addresses, so the ring serves until the switch."""
        [peer] = [other for other in self._nodes if other is not node]
        shared = self._segments_held(peer) | self._segments.keys()
        spare = {}
        for socket, place in self._held[node].items():
            if socket not in used and place.segment not in shared:
                spare[socket] = place
        return spare

    def _addresses(self, node: Node, places: dict[str, Place]) -> dict[str, str]:
        addresses = {}
        for socket, place in places.items():
            ports = [port for port in self._cabling.surveys[node]["ports"] if port["socket"] == socket]
            for twin, port in enumerate(ports[:PORTS_PER_SOCKET]):
                subnet = PORTS_PER_SOCKET * place.segment + twin
                address = self._block.network_address + 256 * subnet + place.host
                addresses[port["name"]] = f"{address}/24"
        return addresses

    def _places_in_netplan(self, node: Node) -> dict[str, Place]:
        survey = self._cabling.surveys[node]
        addresses = netplan.own_addresses(survey)
        found = {}
        for port in survey["ports"]:
            if port["name"] in addresses and (place := self._place_of(addresses[port["name"]])):
                found[port["socket"]] = place
        return found

    def _segments_held(self, node: Node) -> set[int]:
        return {place.segment for place in self._held[node].values()}

    def _hosts_in_last_launch(self, node: Node) -> list[int]:
        places = map(self._place_of, last_launch(node))
        return [place.host for place in places if place]

    def _place_of(self, address: str) -> Place | None:
        """None for an address outside the block, as another cluster's is."""
        offset = int(ip_address(bare(address))) - int(self._block.network_address)
        subnet, host = divmod(offset, 256)
        if 0 <= offset < _BLOCK_SIZE and host in _HOST_NUMBERS:
            return Place(subnet // PORTS_PER_SOCKET, host)
        return None


def _by_seniority(nodes: list[Node]) -> list[Node]:
    """Those that have served together come first, so that a newcomer gives way to them."""
    launches = Counter(last_launch(node) for node in nodes if last_launch(node))
    return sorted(nodes, key=lambda node: -launches[last_launch(node)])
