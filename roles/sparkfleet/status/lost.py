"""Nodes that answered when the run began, and no longer do."""

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.remote.channel import Unreachable
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node.serving import control


def drop_lost(cluster: Cluster) -> bool:
    """Counts them as unreachable from now on, and returns whether there were any."""
    nodes = list(cluster.nodes)
    for node, reason in zip(nodes, each(nodes, _why_lost), strict=True):
        if reason:
            cluster.nodes.remove(node)
            cluster.unreachable[node.name] = reason
    return len(cluster.nodes) < len(nodes)


def _why_lost(node: Node) -> str | None:
    try:
        # With no address to look for, it only answers.
        node.call(control.own_addresses, [])
    except Unreachable as error:
        return str(error)
    return None
