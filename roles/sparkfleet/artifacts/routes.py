"""The addresses at which nodes fetch from each other."""

from collections.abc import Sequence
from itertools import permutations

from sparkfleet.artifacts.swarm import Routes
from sparkfleet.cluster.values import Network
from sparkfleet.remote.node import Node


def find_routes(nodes: Sequence[Node], network: Network | None) -> Routes:
    """The fabric alone if it joins all these nodes. Otherwise, rendezvous addresses fill its gaps."""
    pairs = list(permutations([node.name for node in nodes], 2))
    routes = {
        (sender, to): list(network.routes.get((to, sender), ())) if network else [] for sender, to in pairs
    }
    reached = {nodes[0].name}
    for _ in nodes:
        reached |= {to for sender, to in pairs if sender in reached and routes[sender, to]}
    if len(reached) == len(nodes):
        return routes
    others = {node.name: [address] for node in nodes if (address := node.facts["ssh_address"])}
    if network:
        others |= {name: [address] for name, address in network.rendezvous.items()}
    return {(sender, to): routes[sender, to] or [*others.get(sender, ())] for sender, to in pairs}
