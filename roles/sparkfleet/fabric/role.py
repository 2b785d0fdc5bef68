from collections import defaultdict
from collections.abc import Iterator
from ipaddress import ip_interface
from itertools import permutations

from sparkfleet.release.agent import each
from sparkfleet.release.plan import Cluster, Item, Run, role
from sparkfleet.release.values import Network
from sparkfleet_runtime.node.fabric import survey as node_survey


@role("Fabric")
def links(run: Run) -> Iterator[Item]:
    yield from each(run.clusters, _network)


def _network(cluster: Cluster) -> Network:
    subnets: dict[str, dict[str, str]] = defaultdict(dict)
    surveys = each(cluster.nodes, lambda node: node.call(node_survey.survey))
    for node, survey in zip(cluster.nodes, surveys, strict=True):
        for entry in (ip_interface(a) for i in survey["others"] for a in i["addresses"]):
            if str(entry.ip) != node.facts["ssh_address"]:
                subnets[str(entry.network)][node.name] = str(entry.ip)
    # Loopback and Docker's bridge have the same address on every node.
    fabric = [held for _, held in sorted(subnets.items()) if len(set(held.values())) == len(held) > 1]
    names = [node.name for node in cluster.nodes]
    routes = {
        (a, b): [held[b] for held in fabric if {a, b} <= held.keys()] for a, b in permutations(names, 2)
    }
    management = {node.name: str(node.facts["ssh_address"]) for node in cluster.nodes}
    shared = next((held for held in fabric if len(held) == len(names)), None)
    return Network(cluster, shared or management, routes, ring=bool(fabric and not shared))
