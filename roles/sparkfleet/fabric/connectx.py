"""Decides whether to configure a cluster's ConnectX ports, or to keep and check what they have."""

from collections.abc import Iterable, Iterator

from sparkfleet.fabric import checks, configure, netplan, persisting, shapes
from sparkfleet.fabric.addressing import Assignment
from sparkfleet.fabric.observed import Links
from sparkfleet.release.plan import Change, Item, Note, Problem, Run
from sparkfleet.release.steps import names
from sparkfleet.remote.node import Node


def plan(run: Run, observed: Links) -> Iterator[Item]:
    """The items always hold one `Network`, so that later roles can plan beside any problem."""
    cluster = observed.cluster

    if mistake := shapes.wrong_setting(cluster):
        return _refuse(observed, mistake)
    if missing_cables := observed.missing_cables():
        return _keep(run, observed, missing_cables)
    if not cluster.complete:
        return _keep(run, observed, _notes_on_part(observed))
    if _foreign_configuration(observed) and not cluster.settings.fabric_replace:
        if rebooted := persisting.lost_in_a_reboot(observed):
            return _recover(run, observed, rebooted)
        return _keep(run, observed, _adoption(observed))
    if _is_working(run, observed):
        return _keep(run, observed)
    return _configure(run, observed)


def _refuse(observed: Links, reason: str) -> Iterator[Item]:
    yield Problem(None, None, reason)
    yield observed.network


def _keep(run: Run, observed: Links, findings: Iterable[Item] = ()) -> Iterator[Item]:
    """Leaves the addresses as they are, and reports what is wrong with the links."""
    yield from findings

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


def _notes_on_part(observed: Links) -> Iterator[Note]:
    """Finding out where the cables lead takes every node."""
    if not all(observed.addresses.values()):
        yield Note(f"{observed.cluster.name}'s fabric is configured only by a deploy to all its nodes.")


def _foreign_configuration(observed: Links) -> list[str]:
    """Names the files and addresses on the ports that sparkfleet did not put there."""
    found: list[str] = []
    for survey in observed.surveys.values():
        found.extend(netplan.foreign(survey))
    return found


def _adoption(observed: Links) -> Iterator[Item]:
    example = _foreign_configuration(observed)[0]
    yield Note(f"{observed.cluster.name} keeps the configuration that it has ({example}).", routine=True)
    yield from checks.adopted(observed.network, observed.surveys, observed.how_to_replace())
    yield from persisting.changes(observed)


def _recover(run: Run, observed: Links, rebooted: list[Node]) -> Iterator[Item]:
    """Nothing tells what the lost addresses were, so the whole fabric gets ours."""
    lost = f"No file held {observed.cluster.name}'s addresses, and {names(rebooted)} lost them"
    yield Note(f"{lost}. All its nodes get new ones, which last through a reboot.")
    yield from _configure(run, observed)


def _is_working(run: Run, observed: Links) -> bool:
    if not observed.all_configured():
        return False
    # The addresses fit together, so an unanswered ping may mean that cables were moved.
    if any(_is_unanswered_ping(fault) and not run.skips(fault) for fault in observed.faults):
        return False
    # A newcomer may have brought an address that a host outside the cluster has too.
    return not (observed.has_newcomer and observed.strangers(observed.addresses))


def _configure(run: Run, observed: Links) -> Iterator[Item]:
    obstacles = observed.obstacles()
    yield from obstacles

    # An operator may skip any check, but only an overlap of subnets is safe to configure over. The other
    # obstacles could cut the host off from SSH.
    if any(problem.check != "subnet" for problem in obstacles):
        yield from _keep(run, observed)
    elif observed.ports_off:
        yield from _configure_unseen_cabling(run, observed)
    else:
        yield from _configure_seen_cabling(run, observed)


def _configure_unseen_cabling(run: Run, observed: Links) -> Iterator[Item]:
    """A port that is off does not show its cable, and planning must not switch it on."""
    assignment = observed.free_addresses(observed.expected_cabling())
    change = configure.switch_on_and_assign(run, observed, observed.network_with(assignment))
    yield from _change_and_check(run, observed, assignment, [change])


def _configure_seen_cabling(run: Run, observed: Links) -> Iterator[Item]:
    cabling = observed.discover_cabling()
    if cabling.ring and (refusal := shapes.ring_too_large(observed.cluster)):
        yield from _refuse(observed, refusal)
        return

    wiring_problems = list(cabling.problems())
    yield from wiring_problems

    assignment = observed.free_addresses(cabling)
    if changes := list(configure.assign_addresses(observed, assignment)):
        precautions = configure.precautions(run, observed, assignment)
        yield from _change_and_check(run, observed, assignment, [*precautions, *changes])
        return
    for item in _keep(run, observed):
        # Wrong wiring explains the unanswered pings, so they would only repeat it.
        if not (wiring_problems and _is_unanswered_ping(item)):
            yield item


def _change_and_check(
    run: Run, observed: Links, assignment: Assignment, changes: list[Change]
) -> Iterator[Item]:
    """Puts the tools that the changes need before them, and a check of the result after them."""
    for node, addresses in assignment.items():
        yield from checks.speeds(node, observed.surveys[node], addresses)
    yield from configure.install_missing(observed, "netplan.io", "iputils-ping")
    yield from changes
    yield configure.check_links(run, observed.cluster)
    yield observed.network_with(assignment)


def _is_unanswered_ping(item: Item) -> bool:
    return isinstance(item, Problem) and item.check == "ping"
