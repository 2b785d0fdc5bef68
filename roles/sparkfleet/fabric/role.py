"""Gives the ConnectX ports their addresses, and tells later roles how nodes reach each other."""

from collections.abc import Iterator

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Cell, Network
from sparkfleet.fabric import checks, configure, nccl, netplan, topology
from sparkfleet.fabric.cabling import Cabling
from sparkfleet.fabric.observed import Links
from sparkfleet.release.plan import Change, Item, Note, Problem, Run, role
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node.fabric.addresses import bare, lone_address


@role("Fabric")
def links(run: Run) -> Iterator[Item]:
    """Each cluster's ConnectX links have addresses, and carry jumbo frames over a switch or round a ring.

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
        yield from _plan_lone_host(cluster)
        return

    observed = Links(cluster)

    if cluster.stack.device == "cpu" and not observed.has_connectx:
        yield _tcp_network(observed)
        for node in cluster.nodes:
            yield Cell(cluster, node, "fabric", "tcp")
        return

    items: list[Item] = []
    items.extend(configure.restrict_arp(observed))
    items.extend(_plan_connectx(run, observed))
    is_ring = any(isinstance(item, Network) and item.ring for item in items)

    yield from items
    yield from nccl.problems(cluster, ring=is_ring)
    for node in cluster.nodes:
        is_healthy = not _has_problem(run, node, items)
        yield Cell(cluster, node, "fabric", _status_text(observed, node), ok=is_healthy)


def _plan_lone_host(cluster: Cluster) -> Iterator[Item]:
    """Its ports are left as they are, so it has its old addresses if it gets peers again."""
    rendezvous = {node.name: node.call(lone_address) for node in cluster.nodes}
    yield Network(cluster, rendezvous, routes={})
    yield from nccl.problems(cluster, ring=False)
    for node in cluster.nodes:
        yield Cell(cluster, node, "fabric", "none")


def _tcp_network(observed: Links) -> Network:
    """Without ConnectX, the fabric is any network that the nodes share besides the one that carries SSH."""
    addresses: dict[Node, list[str]] = {}
    for node, survey in observed.surveys.items():
        addresses[node] = []
        for interface in survey["others"]:
            for address in interface["addresses"]:
                if bare(address) != node.facts["ssh_address"]:
                    addresses[node].append(address)
    return topology.network(observed.cluster, addresses, observed.surveys)


def _plan_connectx(run: Run, observed: Links) -> Iterator[Item]:
    """Decides whether to configure the ports, or to keep and check what they have."""
    cluster = observed.cluster
    missing_cables = observed.missing_cables()
    foreign_configuration = _foreign_configuration(observed)

    if missing_cables:
        yield from missing_cables
    elif not cluster.complete:
        # Finding out where the cables lead takes every node.
        if not all(observed.addresses.values()):
            yield Note(f"{cluster.name}'s fabric is configured only by a deploy to all four nodes.")
    elif foreign_configuration and not cluster.settings.fabric_replace:
        yield Note(f"{cluster.name} keeps the configuration that it has ({foreign_configuration[0]}).")
        yield from checks.adopted(observed.network, observed.surveys)
    elif _needs_configuring(run, observed):
        obstacles = _obstacles(observed)
        yield from obstacles
        # An operator may skip any check, but only an overlap of subnets is safe to configure over. The
        # other obstacles could cut the host off from SSH.
        if all(problem.check == "subnet" for problem in obstacles):
            yield from _configure(run, observed)
            return

    yield from _keep(run, observed)


def _foreign_configuration(observed: Links) -> list[str]:
    """Names the files and addresses on the ports that sparkfleet did not put there."""
    found: list[str] = []
    for survey in observed.surveys.values():
        found.extend(netplan.foreign(survey))
    return found


def _needs_configuring(run: Run, observed: Links) -> bool:
    if not observed.all_configured():
        return True
    # The addresses are right, so an unanswered ping may mean that cables were swapped.
    return any(_is_unanswered_ping(fault) and not run.skips(fault) for fault in observed.faults)


def _obstacles(observed: Links) -> list[Problem]:
    found: list[Problem] = []
    for node, survey in observed.surveys.items():
        found.extend(checks.obstacles(node, survey))
    return found


def _keep(run: Run, observed: Links) -> Iterator[Item]:
    """Leaves the addresses as they are, and reports what is wrong with the links."""
    check_later = not observed.can_ping
    for fault in observed.faults:
        # An RDMA device may yet come with the packages that an earlier role installs.
        if fault.check == "rdma" and fault.node and run.changes(fault.node):
            check_later = True
        else:
            yield fault

    if check_later:
        yield from configure.install_missing(observed, "iputils-ping")
        yield configure.check_links(run, observed.cluster)
    yield observed.network


def _configure(run: Run, observed: Links) -> Iterator[Item]:
    """Plans the addresses that suit the cabling."""
    if observed.ports_off:
        # A port that is off does not show its cable, and planning must not switch it on.
        cabling = observed.expected_cabling()
        change = configure.switch_on_and_assign(run, observed.cluster, cabling.ring)
        yield from _change_and_check(run, observed, cabling, [change])
        return

    cabling = observed.discover_cabling()
    wiring_problems = list(cabling.problems())
    changes = list(configure.assign_addresses(observed, cabling.assignment()))

    yield from wiring_problems
    if changes:
        yield from _change_and_check(run, observed, cabling, changes)
        return
    for item in _keep(run, observed):
        # Wrong wiring explains the unanswered pings, so they would only repeat it.
        if wiring_problems and _is_unanswered_ping(item):
            continue
        yield item


def _change_and_check(run: Run, observed: Links, cabling: Cabling, changes: list[Change]) -> Iterator[Item]:
    """Puts the tools that the changes need before them, and a check of the result after them."""
    assignment = cabling.assignment()
    for node, addresses in assignment.items():
        yield from checks.speeds(node, observed.surveys[node], addresses)
    yield from configure.install_missing(observed, "netplan.io", "iputils-ping")
    yield from changes
    yield configure.check_links(run, observed.cluster)
    yield observed.network_with(assignment)


def _is_unanswered_ping(item: Item) -> bool:
    return isinstance(item, Problem) and item.check == "ping"


def _has_problem(run: Run, node: Node, items: list[Item]) -> bool:
    return any(isinstance(item, Problem) and item.node is node and not run.skips(item) for item in items)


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
    shape = "ring" if observed.network.ring else "switch"
    speeds = "+".join(speed_by_socket.values())
    return f"{shape} {speeds}"
