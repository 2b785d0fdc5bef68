"""From the nodes' addresses to who reaches whom, and where the ranks meet."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from ipaddress import IPv4Interface, IPv4Network
from itertools import permutations

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Network
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.fabric.addresses import Interface, bare
from sparkfleet_runtime.node.fabric.survey import NetworkSurvey
from sparkfleet_runtime.node.system.lan import is_tunnel

Surveys = Mapping[Node, NetworkSurvey]
Addresses = Mapping[Node, Iterable[str]]  # with their prefix lengths
Subnet = dict[Node, list[str]]  # without


def network(cluster: Cluster, fabric: Addresses, surveys: Surveys) -> Network:
    subnets = shared_subnets(_without_tunnels(fabric, surveys))
    nodes = cluster.nodes
    routes = {
        (a.name, b.name): [address for held in subnets if {a, b} <= held.keys() for address in held[b]]
        for a, b in permutations(nodes, 2)
    }
    if whole := next((held for held in subnets if len(held) == len(nodes)), None):
        return Network(cluster, {node.name: whole[node][0] for node in nodes}, routes)
    # Not a switch that one node has left.
    ring = all(len(held) == 2 for held in subnets) and len(set(map(frozenset, subnets))) > 1
    meeting = _management(surveys)
    sources = frozenset(a for node in nodes for a in _sources(surveys[node], meeting[node]))
    return Network(cluster, {node.name: meeting[node] for node in nodes}, routes, ring, sources)


def shared_subnets(addresses: Addresses) -> list[Subnet]:
    subnets: dict[IPv4Network, Subnet] = defaultdict(lambda: defaultdict(list))
    for node, own in addresses.items():
        for address in own:
            subnets[IPv4Interface(address).network][node].append(bare(address))
    # Loopback and Docker's bridge have the same address on every node.
    return [
        dict(held)
        for _, held in sorted(subnets.items())
        if len({own[0] for own in held.values()}) == len(held) > 1
    ]


def neighbouring(nodes: Sequence[Node]) -> list[tuple[Node, Node]]:
    return list(zip(nodes, [*nodes[1:], *nodes[:1]], strict=True))


def misordered(nodes: Sequence[Node], joined: set[tuple[Node, Node]]) -> str | None:
    """What to say if these pairs make a ring, given that it is not the ranks'."""
    for rest in permutations(nodes[1:]):
        if set(neighbouring(order := [nodes[0], *rest])) <= joined:
            return (
                f"the ring runs {', '.join(map(str, order))}, and ranks must follow the cables. "
                "List the hosts in that order, or set sparkfleet_rank."
            )
    return None


def last_launch(node: Node) -> tuple[str, ...]:
    """The ranks' addresses in the last launch that the node has on record."""
    return tuple(node.facts.get("rendezvous_addresses", ()))


def _without_tunnels(fabric: Addresses, surveys: Surveys) -> Addresses:
    """A VPN that all nodes have joined is no fabric, unless the ranks meet on it already."""
    kept = {}
    for node, own in fabric.items():
        tunnelled = _usable(filter(is_tunnel, surveys[node]["others"]))
        kept[node] = [a for a in own if a not in tunnelled or _is_in_use(node, bare(a))]
    return kept


def _management(surveys: Surveys) -> dict[Node, str]:
    """A subnet that all nodes share: wired rather than Wi-Fi, then the one in use, then SSH's."""
    others = {node: survey["others"] for node, survey in surveys.items()}
    wireless = {bare(a) for own in others.values() for i in own if i["wireless"] for a in i["addresses"]}

    def drawbacks(node: Node, address: str) -> tuple[bool, bool, bool]:
        return address in wireless, not _is_in_use(node, address), address != node.facts["ssh_address"]

    def total(choice: dict[Node, str]) -> list[int]:
        by_node = [drawbacks(node, address) for node, address in choice.items()]
        return [sum(column) for column in zip(*by_node, strict=True)]

    usable = {node: _usable(own) for node, own in others.items()}
    choices = []
    for held in shared_subnets(_without_tunnels(usable, surveys)):
        if len(held) == len(surveys):
            choices.append({node: min(own, key=partial(drawbacks, node)) for node, own in held.items()})
    if choices:
        return min(choices, key=total)
    return {node: _routed(node, survey) for node, survey in surveys.items()}


def _routed(node: Node, survey: NetworkSurvey) -> str:
    """For nodes that share no subnet: the address in use, or else the one on the local network."""
    others = [bare(address) for address in _usable(survey["others"])]
    for address in others:
        if _is_in_use(node, address):
            return address
    usable = others + [bare(address) for address in _usable(survey["ports"])]
    outward = [bare(address) for address in _usable(_outward(survey))]
    ssh = node.facts["ssh_address"]
    return str(ssh) if ssh in usable else next(iter(outward + usable), str(ssh))


def _is_in_use(node: Node, address: str) -> bool:
    """Ranks stay where they meet, since a new address restarts them."""
    return address in last_launch(node)


def _sources(survey: NetworkSurvey, meeting: str) -> list[str]:
    """A host with Wi-Fi and a cable may call from either."""
    own = [IPv4Interface(address) for address in _usable(survey["others"])]
    subnets = [address.network for address in own if str(address.ip) == meeting]
    holders = [i for i in survey["others"] if meeting in map(bare, i["addresses"])]
    near = [str(address.ip) for address in own if address.network in subnets]
    return near + [bare(address) for address in _usable(holders + _outward(survey))]


def _outward(survey: NetworkSurvey) -> list[Interface]:
    return [
        interface
        for interface in survey["others"]
        if ("default", interface["name"]) in map(tuple, survey["routes"])
    ]


def _usable(interfaces: Iterable[Interface]) -> list[str]:
    return [a for i in interfaces if i["carrier"] for a in i["addresses"] if not IPv4Interface(a).is_loopback]
