from collections.abc import Iterator

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Cell, Network
from sparkfleet.fabric import checks, configure, nccl, netplan, topology
from sparkfleet.fabric.observed import Links
from sparkfleet.release.plan import Change, Item, Note, Problem, Run, role
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node.fabric.addresses import bare


@role("Fabric")
def links(run: Run) -> Iterator[Item]:
    for items in each(run.clusters, lambda cluster: list(_cluster(run, cluster))):
        yield from items


def _cluster(run: Run, cluster: Cluster) -> Iterator[Item]:
    seen = Links(cluster)
    if cluster.stack.device == "cpu" and not any(survey["ports"] for survey in seen.surveys.values()):
        yield _without_connectx(seen)
        yield from (Cell(cluster, node, "fabric", "tcp") for node in cluster.nodes)
        return
    items = [*configure.own_answers(seen), *_with_connectx(run, seen)]
    yield from items
    yield from nccl.problems(cluster, ring=any(isinstance(item, Network) and item.ring for item in items))
    yield from (_cell(run, seen, node, items) for node in cluster.nodes)


def _without_connectx(seen: Links) -> Network:
    """Whatever the nodes share besides the network that SSH comes over."""
    addresses = {
        node: [a for i in survey["others"] for a in i["addresses"] if bare(a) != node.facts["ssh_address"]]
        for node, survey in seen.surveys.items()
    }
    return topology.network(seen.cluster, addresses, seen.surveys)


def _with_connectx(run: Run, seen: Links) -> Iterator[Item]:
    cluster, surveys = seen.cluster, seen.surveys
    foreign = [found[0] for survey in surveys.values() if (found := netplan.foreign(survey))]
    if uncabled := [problem for node in surveys for problem in checks.cables(node, surveys[node])]:
        yield from uncabled
    elif not cluster.complete:
        if not all(seen.live.values()):
            yield Note(f"{cluster.name}'s fabric is configured only by a deploy to all four nodes.")
    elif foreign and not cluster.settings.fabric_replace:
        yield Note(f"{cluster.name} keeps the configuration that it has ({foreign[0]}).")
        yield from checks.adopted(seen.network, surveys)
    elif not seen.are_settled() or any(p.check == "ping" and not run.skips(p) for p in seen.faults):
        obstacles = [problem for node in surveys for problem in checks.obstacles(node, surveys[node])]
        yield from obstacles
        # Skipping the check of the management interface must not put that at risk.
        if all(problem.check == "subnet" for problem in obstacles):
            yield from _configured(run, seen)
            return
    yield from _as_it_is(run, seen)


def _as_it_is(run: Run, seen: Links) -> Iterator[Item]:
    # RDMA devices may yet come with the packages that an earlier role installs.
    early = [p for p in seen.faults if p.check == "rdma" and p.node and run.changes(p.node)]
    yield from (problem for problem in seen.faults if problem not in early)
    if early or not seen.can_ping:
        yield from configure.tools(seen, "iputils-ping")
        yield configure.proof(run, seen.cluster)
    yield seen.network


def _configured(run: Run, seen: Links) -> Iterator[Item]:
    cluster = seen.cluster
    if seen.dark:
        cabling = seen.assumed()
        summary = (
            f"switch the ConnectX ports on, and configure them for a {'ring' if cabling.ring else 'switch'}"
        )
        changes = [Change(cluster.nodes, summary, lambda: configure.in_the_dark(run, cluster, cabling.ring))]
    else:
        cabling = seen.discover()
        problems = list(cabling.problems())
        yield from problems
        changes = list(configure.addresses(seen, cabling.assignment()))
    if not changes:
        yield from (item for item in _as_it_is(run, seen) if not (problems and _is_silence(item)))
        return
    wanted = cabling.assignment()
    yield from (p for node in wanted for p in checks.speeds(node, seen.surveys[node], wanted[node]))
    yield from configure.tools(seen, "netplan.io", "iputils-ping")
    yield from changes
    yield configure.proof(run, cluster)
    yield seen.network_of(wanted)


def _is_silence(item: Item) -> bool:
    return isinstance(item, Problem) and item.check == "ping"


def _cell(run: Run, seen: Links, node: Node, items: list[Item]) -> Cell:
    ports = [port for port in seen.surveys[node]["ports"] if port["name"] in seen.live[node]]
    speeds = {port["socket"]: f"{port['speed'] // 1000}G" if port["speed"] else "?" for port in ports}
    text = f"{'ring' if seen.network.ring else 'switch'} {'+'.join(speeds.values())}" if ports else "down"
    faults = [
        item for item in items if isinstance(item, Problem) and item.node is node and not run.skips(item)
    ]
    return Cell(seen.cluster, node, "fabric", text, ok=not faults)
