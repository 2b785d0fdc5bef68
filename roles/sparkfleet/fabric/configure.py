"""The changes that give the ports their addresses, and the check that they work."""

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
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.fabric import arp
from sparkfleet_runtime.node.fabric import netplan as node_netplan
from sparkfleet_runtime.node.fabric.survey import NetworkSurvey
from sparkfleet_runtime.node.system import apt

# A new MTU may take a link down for a moment, and these checks fail until it is back.
_TRANSIENT_CHECKS = ("cable", "ping", "rdma")
_RETRIES = 2
_RETRY_SECONDS = 3


def install_missing(links: Links, *packages: str) -> Iterator[Change]:
    for node, survey in links.surveys.items():
        missing = [name for name in survey["missing_packages"] if name in packages]
        if missing:
            yield Change([node], f"install {', '.join(missing)}", node.action(apt.install, missing))


def restrict_arp(links: Links) -> Iterator[Change]:
    """Has each port answer ARP for itself alone. That changes no address, so it suits any configuration."""
    ports: dict[Node, list[str]] = {}
    outdated = []
    for node, survey in links.surveys.items():
        if "arp" in node.settings.skip_checks:
            continue
        names = [port["name"] for port in survey["ports"] if not checks.is_management(node, survey, port)]
        ports[node] = names
        if names and survey["arp_rules"] != arp.render(names):
            outdated.append(node)

    def restrict() -> None:
        each(outdated, lambda node: node.call(arp.restrict, ports[node]))
        # Any node may have cached a wrong answer.
        each(ports, lambda node: node.call(arp.forget, ports[node]))

    if outdated:
        yield Change(outdated, f"have each port answer ARP for itself alone, in {arp.SYSCTLS}", restrict)


def assign_addresses(links: Links, assignment: Assignment) -> Iterator[Change]:
    for node, wanted in assignment.items():
        if not links.is_configured(node, wanted):
            yield _netplan_change(node, links.surveys[node], wanted)


def _netplan_change(node: Node, survey: NetworkSurvey, wanted: dict[str, str]) -> Change:
    text = netplan.render(wanted, survey["network_manager"])
    files_to_retire = list(netplan.claims(survey))
    ports_to_clear = []
    for port in survey["ports"]:
        if port["addresses"] and port["addresses"] != [wanted.get(port["name"])]:
            ports_to_clear.append(port["name"])

    listed = ", ".join(f"{name} {address}" for name, address in wanted.items())
    summary = f"give {listed}, at MTU 9000"
    for path in files_to_retire:
        summary += f"; rename {path} to *{node_netplan.RETIRED}"

    action = node.action(node_netplan.configure, text, wanted, files_to_retire, ports_to_clear)
    return Change([node], summary, action, _netplan_diff(survey["own_netplan"], text))


def _netplan_diff(old: str, new: str) -> str:
    """A new file gets no diff, since the summary says all that is in it."""
    if not old:
        return ""
    path = str(node_netplan.OWN)
    return "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), path, path))


def switch_on_and_assign(run: Run, cluster: Cluster, expect_ring: bool) -> Change:
    """Ports that are off hide their cables, so this change chooses the addresses only when it runs."""
    shape = "ring" if expect_ring else "switch"
    summary = f"switch the ConnectX ports on, and configure them for a {shape}"
    return Change(cluster.nodes, summary, partial(_switch_on_and_assign, run, cluster, expect_ring))


def _switch_on_and_assign(run: Run, cluster: Cluster, expect_ring: bool) -> None:
    ports_off = Links(cluster).ports_off
    each(ports_off, lambda node: node.call(node_netplan.raise_links, ports_off[node]))

    links = Links(cluster)
    _raise_unless_skipped(run, links.missing_cables())
    cabling = links.discover_cabling()
    _raise_unless_skipped(run, cabling.problems())
    each(assign_addresses(links, cabling.assignment()), lambda change: change.action())

    # Later roles were planned for the expected cabling, so they must not run on another.
    if cabling.ring != expect_ring:
        shape = "ring" if cabling.ring else "switch"
        raise SparkfleetError(
            f"{cluster.name} is cabled as a {shape}, which did not show while "
            "its ports were off. They are configured now: deploy again."
        )


def check_links(run: Run, cluster: Cluster) -> Change:
    return Change(cluster.nodes, "check every link with a jumbo ping", partial(_check_links, run, cluster))


def _check_links(run: Run, cluster: Cluster) -> None:
    faults = _current_faults(cluster)
    for _ in range(_RETRIES):
        may_clear = any(fault.check in _TRANSIENT_CHECKS and not run.skips(fault) for fault in faults)
        if not may_clear:
            break
        gevent.sleep(_RETRY_SECONDS)
        faults = _current_faults(cluster)
    _raise_unless_skipped(run, faults)


def _current_faults(cluster: Cluster) -> list[Problem]:
    links = Links(cluster)
    return links.missing_cables() + links.faults


def _raise_unless_skipped(run: Run, problems: Iterable[Problem]) -> None:
    lines = problem_lines(problem for problem in problems if not run.skips(problem))
    if lines:
        raise SparkfleetError("\n".join(lines))
