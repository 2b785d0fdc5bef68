from collections.abc import Iterator
from functools import partial

from sparkfleet.release.plan import Change, Conclusion, Item, Note, Problem, Run, role
from sparkfleet.release.steps import names
from sparkfleet.remote.bundle import bundle
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.removal import changes, staying, stopping
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.removal import course, ports
from sparkfleet_runtime.node.removal.survey import RemovalSurvey, survey
from sparkfleet_runtime.wording import grouped


@role("Remove", needs_all=False, needs_settings=False, needs_profile=False)
def remove(run: Run) -> Iterator[Item]:
    """No host has anything of sparkfleet's but its models and apt's packages.

    Example, as a deploy file:

        from sparkfleet import removal
        from sparkfleet.release.apply import apply

        apply(removal.remove)
    """
    named_roots = {name: str(s.root) for cluster in run.clusters for name, s in cluster.members.items()}
    found = each(run.nodes, lambda node: node.call(survey, named_roots[node.name]))
    surveys = dict(zip(run.nodes, found, strict=True))
    due = {node: own for node, own in surveys.items() if changes.has_any(node, own)}

    lines = [(node, line) for node, own in surveys.items() for line in staying.lines(node, own, node in due)]
    for line, nodes in grouped(lines).items():
        yield Note(f"{names(nodes)}: {line}")
    if due:
        yield from _plan(run, due)

    lost = {name: why for cluster in run.clusters for name, why in cluster.unreachable.items()}
    if lost:
        yield from map(Note, lost.values())
        # It comes last and is no Problem, so that a dead host does not keep the others from being cleared.
        summary = f"then fail, since nothing is removed from {', '.join(lost)}"
        yield Change(run.nodes, summary, partial(_fail, list(lost)))


def _plan(run: Run, due: dict[Node, RemovalSurvey]) -> Iterator[Item]:
    for node, own in due.items():
        if own["netplan_error"]:
            yield Problem(node, None, own["netplan_error"])
        if own["services"]["is_updating"]:
            remedy = "Wait for it, or run deploys/maintain.py, which finishes it."
            yield Problem(node, None, f"has an update that has not ended. {remedy}")
    # After a removal, only the models are left to delete.
    installed = {node: own for node, own in due.items() if _is_installed(own)}
    if installed:
        yield from stopping.plan(run, installed)
    for node, own in due.items():
        yield from changes.to_host(node, own)
    yield from _endings(installed)


def _is_installed(own: RemovalSurvey) -> bool:
    has_settings = own["configuration"]["files"] or own["boot_fixes"] or ports.has_work(own["ports"])
    has_software = own["services"]["units"] or any(root["has_software"] for root in own["roots"])
    return bool(own["records"] or own["accounts"] or has_settings or has_software)


def _endings(due: dict[Node, RemovalSurvey]) -> Iterator[Item]:
    cut_off = [node for node, own in due.items() if _carries_ssh(node, own)]
    if not cut_off:
        for node, own in due.items():
            if ports.has_work(own["ports"]):
                yield Change([node], changes.to_ports(own["ports"]), node.action(course.give_ports_back))
        for node in due:
            yield Change([node], changes.TO_RECORDS, node.action(course.end))
        return
    # One host may be the way to another, so none changes its ports before all are done with the rest.
    for node, own in due.items():
        if ports.has_work(own["ports"]):
            yield Note(f"{node}: once this run has ended, it will {changes.to_ports(own['ports'])}")
    warning = f"SSH reaches {names(cut_off)} over a ConnectX port, and may no longer do so afterwards"
    summary = f"finish alone once this run has ended, since {warning}"
    yield Change(list(due), summary, partial(_end_alone, list(due)))
    yield Conclusion(
        f"{warning}. Each host gives its ports back in a few seconds, and `journalctl -u {course.UNIT}` "
        "there says how that went."
    )


def _carries_ssh(node: Node, own: RemovalSurvey) -> bool:
    return node.facts["entry_address"] in own["ports"]["reachable_at"]


def _end_alone(nodes: list[Node]) -> None:
    each(nodes, lambda node: node.call(course.end_alone, bundle()))


def _fail(hosts: list[str]) -> None:
    listed = ",".join(hosts)
    raise SparkfleetError(
        f"Nothing was removed from {listed}. Run this again with --limit {listed} once SSH gets through."
    )
