"""The changes that give the ports their addresses, and the check that they work."""

from collections.abc import Iterable, Iterator
from functools import partial

import gevent

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.downloads import AptPackages
from sparkfleet.cluster.values import Network
from sparkfleet.fabric import checks, draining, netplan, netplan_diffs, shapes
from sparkfleet.fabric.addressing import Assignment
from sparkfleet.fabric.observed import Links, is_up_at
from sparkfleet.release.plan import Change, Cost, Problem, Run
from sparkfleet.release.steps import problem_lines
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.fabric import arp
from sparkfleet_runtime.node.fabric import netplan as node_netplan
from sparkfleet_runtime.node.fabric.survey import NetworkSurvey
from sparkfleet_runtime.node.system import apt, network_before

# A new MTU may take a link down for a moment, and these checks fail until it is back.
_TRANSIENT_CHECKS = ("cable", "ping", "rdma")
_RETRIES = 2
_RETRY_SECONDS = 3


def install_missing(links: Links, *packages: str) -> Iterator[Change | AptPackages]:
    for node, survey in links.surveys.items():
        missing = [name for name in survey["missing_packages"] if name in packages]
        if missing:
            install = node.action(apt.install, missing)
            yield Change([node], f"install {', '.join(missing)}", install, cost=Cost(download_bytes=None))
            yield AptPackages(links.cluster, node, missing)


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
        each(outdated, lambda node: node.call(network_before.note_arp, ports[node]))
        each(outdated, lambda node: node.call(arp.restrict, ports[node]))
        # Any node may have cached a wrong answer.
        each(ports, lambda node: node.call(arp.forget, ports[node]))

    if outdated:
        yield Change(outdated, f"have each port answer ARP for itself alone, in {arp.SYSCTLS}", restrict)


def precautions(run: Run, links: Links, assignment: Assignment) -> Iterator[Change]:
    """What comes before `assign_addresses`."""
    cluster = links.cluster
    # A host may have come up since the plan, or another cluster on the switch may have been configured.
    check = partial(_check_that_free, run, links, assignment)
    yield Change(cluster.nodes, "check that no other host has the fabric's addresses", check)

    interrupted = []
    for node, wanted in assignment.items():
        in_use = links.addresses[node].keys()
        if not links.is_configured(node, wanted) and in_use - _undisturbed(links.surveys[node], wanted):
            interrupted.append(node)
    yield from draining.before_cutting_off(run, cluster, interrupted)


def _check_that_free(run: Run, links: Links, assignment: Assignment) -> None:
    problems = []
    for address, mac in links.strangers(assignment).items():
        found = f"{address} was free when the plan was made, and now {mac} answers there"
        problems.append(Problem(None, "subnet", f"{found}. Deploy again, which chooses another."))
    _raise_unless_skipped(run, problems)


def assign_addresses(links: Links, assignment: Assignment) -> Iterator[Change]:
    for node, wanted in assignment.items():
        if not links.is_configured(node, wanted):
            yield _netplan_change(node, links.surveys[node], wanted)


def _undisturbed(survey: NetworkSurvey, wanted: dict[str, str]) -> set[str]:
    """The ports that our file already gives what is wanted. Bringing them up anew would end RDMA on them."""
    # A reload of networkd takes the addresses off every port whose file netplan has generated again.
    if not survey["network_manager"]:
        return set()
    own = netplan.own_addresses(survey)
    if netplan.claims(survey) or survey["own_netplan"] != netplan.render(own, network_manager=True):
        return set()
    found = set()
    for port in survey["ports"]:
        name = port["name"]
        if name in wanted and own.get(name) == wanted[name] and is_up_at(port, wanted[name]):
            found.add(name)
    return found


def _netplan_change(node: Node, survey: NetworkSurvey, wanted: dict[str, str]) -> Change:
    text = netplan.render(wanted, survey["network_manager"])
    files_to_retire = list(netplan.claims(survey))
    undisturbed = _undisturbed(survey, wanted)
    ports_to_raise = {}
    ports_to_clear = []
    for port in survey["ports"]:
        name = port["name"]
        if name in wanted and port["carrier"] and name not in undisturbed:
            ports_to_raise[name] = wanted[name]
        if port["addresses"] and port["addresses"] != [wanted.get(name)]:
            ports_to_clear.append(name)

    held = {port["name"]: port["addresses"] for port in survey["ports"]}
    listed = ", ".join(_new_address(name, address, held.get(name, [])) for name, address in wanted.items())
    summary = f"give {listed}, at MTU 9000{_renames(files_to_retire)}"

    def configure() -> None:
        node.call(network_before.note_ports, [*wanted, *ports_to_clear], files_to_retire)
        node.call(node_netplan.configure, text, ports_to_raise, files_to_retire, ports_to_clear)

    return Change([node], summary, configure, _netplan_diff(survey, files_to_retire, text))


def _new_address(port: str, address: str, held: list[str]) -> str:
    old = [other for other in held if other != address]
    return f"{port} {address} in place of {' and '.join(old)}" if old else f"{port} {address}"


def _renames(paths: Iterable[str]) -> str:
    return "".join(f"; rename {path} to *{node_netplan.RETIRED}" for path in paths)


def _netplan_diff(survey: NetworkSurvey, files_to_retire: list[str], text: str) -> str:
    """A new file that replaces none gets no diff, since the summary says all that is in it."""
    if not (survey["own_netplan"] or files_to_retire):
        return ""
    diffs = [netplan_diffs.between(path, survey["other_netplans"][path], "") for path in files_to_retire]
    diffs.append(netplan_diffs.between(str(node_netplan.OWN), survey["own_netplan"], text))
    return "".join(diffs)


def switch_on_and_assign(run: Run, links: Links, expected: Network) -> Change:
    """Ports that are off hide their cables, so this change chooses the addresses only when it runs."""
    shape = shapes.name(expected.cluster, expected.ring)
    summary = f"switch the ConnectX ports on, and configure them for a {shape}"
    # The hosts' files are often alike, and each text is shown once.
    retired = {}
    for survey in links.surveys.values():
        for path in netplan.claims(survey):
            retired[netplan_diffs.between(path, survey["other_netplans"][path], "")] = path
    summary += _renames(dict.fromkeys(retired.values()))
    return Change(links.nodes, summary, partial(_switch_on_and_assign, run, expected), "".join(retired))


def _switch_on_and_assign(run: Run, expected: Network) -> None:
    cluster = expected.cluster
    ports_off = Links(cluster).ports_off
    each(ports_off, lambda node: node.call(network_before.note_ports, ports_off[node], []))
    each(ports_off, lambda node: node.call(node_netplan.raise_links, ports_off[node]))

    links = Links(cluster)
    _raise_unless_skipped(run, links.missing_cables())
    cabling = links.discover_cabling()
    if cabling.ring and (refusal := shapes.ring_too_large(cluster)):
        raise SparkfleetError(refusal)
    _raise_unless_skipped(run, cabling.problems())

    assignment = links.free_addresses(cabling)
    for precaution in precautions(run, links, assignment):
        precaution.action()
    each(assign_addresses(links, assignment), lambda change: change.action())

    # Later roles were planned for the expected network, so they must not run on another.
    actual = links.network_with(assignment)
    if actual.ring != expected.ring:
        surprise = f"is cabled as a {shapes.name(cluster, actual.ring)}"
    elif actual != expected:
        surprise = "needs other addresses than were planned"
    else:
        return
    raise SparkfleetError(
        f"{cluster.name} {surprise}, which did not show while its ports were off. "
        "They are configured now: deploy again."
    )


def check_links(run: Run, cluster: Cluster) -> Change:
    summary = "check every link with a jumbo ping and a TCP connection"
    return Change(cluster.nodes, summary, partial(_check_links, run, cluster))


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
