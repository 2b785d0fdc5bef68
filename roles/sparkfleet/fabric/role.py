"""Gives the ConnectX ports their addresses, and tells later roles how nodes reach each other."""

from collections.abc import Iterator

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Cell, Network
from sparkfleet.fabric import checks, configure, connectx, nccl, netplan, shapes, topology
from sparkfleet.fabric.observed import Links
from sparkfleet.release.plan import Item, Problem, Run, role
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node.fabric.addresses import bare, lone_address
from sparkfleet_runtime.node.fabric.probes import MTU


@role("Fabric")
def links(run: Run) -> Iterator[Item]:
    """Each cluster's ConnectX links have addresses and carry jumbo frames. A lone host needs none.

    A configuration that somebody else wrote is checked and kept, unless `sparkfleet_fabric_replace` is set.
    Later roles find the result as the cluster's `Network`.

    Example, as a deploy file:

        from sparkfleet import fabric
        from sparkfleet.release.apply import apply

        apply(fabric.links)
    """
    plans = each(run.clusters, lambda cluster: list(_plan_cluster(run, cluster)))
    for plan in plans:
        yield from plan


def _plan_cluster(run: Run, cluster: Cluster) -> Iterator[Item]:
    if len(cluster.members) == 1:
        return _plan_lone_host(cluster)
    observed = Links(cluster)
    if cluster.stack.device == "cpu" and not observed.has_connectx:
        return _plan_tcp(observed)
    return _plan_connectx(run, observed)


def _plan_lone_host(cluster: Cluster) -> Iterator[Item]:
    """Its ports are left as they are, so it has its old addresses if it gets peers again."""
    rendezvous = {node.name: node.call(lone_address) for node in cluster.nodes}
    yield Network(cluster, rendezvous, routes={})
    yield from nccl.problems(cluster, ring=False)
    for node in cluster.nodes:
        yield Cell(cluster, node, "fabric", "none")


def _plan_tcp(observed: Links) -> Iterator[Item]:
    """Without ConnectX, the fabric is any network that the nodes share besides the one that carries SSH."""
    cluster = observed.cluster
    addresses: dict[Node, list[str]] = {}
    for node, survey in observed.surveys.items():
        addresses[node] = []
        for interface in survey["others"]:
            for address in interface["addresses"]:
                if bare(address) != node.facts["ssh_address"]:
                    addresses[node].append(address)

    yield topology.network(cluster, addresses, observed.surveys)
    for node in cluster.nodes:
        yield Cell(cluster, node, "fabric", "tcp")


def _plan_connectx(run: Run, observed: Links) -> Iterator[Item]:
    cluster = observed.cluster
    yield from configure.restrict_arp(observed)

    items = list(connectx.plan(run, observed))
    yield from items

    is_ring = any(isinstance(item, Network) and item.ring for item in items)
    yield from nccl.problems(cluster, ring=is_ring)

    faulty = {item.node for item in items if isinstance(item, Problem) and not run.skips(item)}
    for node in cluster.nodes:
        # A deploy may plan to mend a port and report no problem. Until it has, the ranks are slow or down.
        detail = "; ".join(_port_faults(observed, node))
        ok = node not in faulty and not detail
        yield Cell(cluster, node, "fabric", _status_text(observed, node), ok, detail)


def _port_faults(observed: Links, node: Node) -> Iterator[str]:
    survey = observed.surveys[node]
    used = observed.addresses[node]
    own = netplan.own_addresses(survey)
    skipped = node.settings.skip_checks
    for port in survey["ports"]:
        name = port["name"]
        if name in own and port["carrier"] and name not in used:
            yield f"{name} has lost its address"
        if name not in used:
            continue
        if port["mtu"] < MTU and "mtu" not in skipped:
            yield f"{name} has MTU {port['mtu']}, not {MTU}"
        if (speed := checks.low_speed(port)) and "link-speed" not in skipped:
            yield f"{name} {speed}"


def _status_text(observed: Links, node: Node) -> str:
    """Describes the node's links for the status table, as in "ring 200G+200G"."""
    # The two ports of a socket share one cable, so its speed is shown once.
    speed_by_socket = {}
    for port in observed.surveys[node]["ports"]:
        if port["name"] not in observed.addresses[node]:
            continue
        if port["speed"]:
            speed_by_socket[port["socket"]] = f"{port['speed'] // 1000}G"
        else:
            speed_by_socket[port["socket"]] = "?"

    if not speed_by_socket:
        return "down"
    shape = shapes.name(observed.cluster, observed.network.ring)
    speeds = "+".join(speed_by_socket.values())
    return f"{shape} {speeds}"
