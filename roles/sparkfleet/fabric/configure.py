"""The changes that give the ports their addresses, and the proof that they work."""

import difflib
from collections.abc import Iterable, Iterator
from functools import partial

import gevent

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.fabric import checks, netplan
from sparkfleet.fabric.cabling import Assignment
from sparkfleet.fabric.observed import Links
from sparkfleet.release.plan import Change, Problem, Run
from sparkfleet.release.steps import problem_lines
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.fabric import arp
from sparkfleet_runtime.node.fabric import netplan as node_netplan
from sparkfleet_runtime.node.system import apt

_TRIES = 3  # a new MTU may take the link down for a moment


def tools(links: Links, *packages: str) -> Iterator[Change]:
    for node, seen in links.surveys.items():
        if missing := [name for name in seen["missing_packages"] if name in packages]:
            yield Change([node], f"install {', '.join(missing)}", node.action(apt.install, missing))


def own_answers(links: Links) -> Iterator[Change]:
    """Also beside a configuration that we keep: it changes no address."""
    ports = {
        node: [port["name"] for port in seen["ports"] if not checks.is_management(node, seen, port)]
        for node, seen in links.surveys.items()
        if "arp" not in node.settings.skip_checks
    }

    def restrict() -> None:
        each(lacking, lambda node: node.call(arp.restrict, ports[node]))
        each(ports, lambda node: node.call(arp.forget, ports[node]))

    if lacking := [n for n in ports if ports[n] and links.surveys[n]["arp_rules"] != arp.render(ports[n])]:
        yield Change(lacking, f"have each port answer ARP for itself alone, in {arp.SYSCTLS}", restrict)


def addresses(links: Links, assignment: Assignment) -> Iterator[Change]:
    for node, wanted in assignment.items():
        if links.has(node, wanted):
            continue
        seen, path = links.surveys[node], str(node_netplan.OWN)
        text, retire = netplan.render(wanted, seen["network_manager"]), list(netplan.claims(seen))
        release = [p["name"] for p in seen["ports"] if p["addresses"] not in ([], [wanted.get(p["name"])])]
        summary = f"give {', '.join(f'{port} {address}' for port, address in wanted.items())}, at MTU 9000"
        summary += "".join(f"; rename {old} to *{node_netplan.RETIRED}" for old in retire)
        before = seen["own_netplan"].splitlines(True)
        diff = "".join(difflib.unified_diff(before, text.splitlines(True), path, path)) if before else ""
        yield Change(
            [node], summary, node.action(node_netplan.configure, text, wanted, retire, release), diff
        )


def in_the_dark(run: Run, cluster: Cluster, ring: bool) -> None:
    """Switches the ports on, and only then can find the cables. Later roles were planned for `ring`."""
    dark = Links(cluster).dark
    each(dark, lambda node: node.call(node_netplan.raise_links, dark[node]))
    links = Links(cluster)
    _refuse(run, (problem for node, seen in links.surveys.items() for problem in checks.cables(node, seen)))
    cabling = links.discover()
    _refuse(run, cabling.problems())
    each(addresses(links, cabling.assignment()), lambda change: change.action())
    if cabling.ring != ring:
        raise SparkfleetError(
            f"{cluster.name} is cabled as a {'ring' if cabling.ring else 'switch'}, which did not show while "
            "its ports were off. They are configured now: deploy again."
        )


def proof(run: Run, cluster: Cluster) -> Change:
    return Change(cluster.nodes, "check every link with a jumbo ping", partial(_prove, run, cluster))


def _prove(run: Run, cluster: Cluster) -> None:
    for tries_left in reversed(range(_TRIES)):
        links = Links(cluster)
        faults = [problem for node, seen in links.surveys.items() for problem in checks.cables(node, seen)]
        faults += links.faults
        passing = (
            problem.check in ("cable", "ping", "rdma") and not run.skips(problem) for problem in faults
        )
        if not (tries_left and any(passing)):
            break
        gevent.sleep(3)
    _refuse(run, faults)


def _refuse(run: Run, problems: Iterable[Problem]) -> None:
    if lines := problem_lines(problem for problem in problems if not run.skips(problem)):
        raise SparkfleetError("\n".join(lines))
