from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.maintenance import judging, readiness, wording
from sparkfleet.maintenance.agenda import Agenda
from sparkfleet.maintenance.host import Host
from sparkfleet.maintenance.procedure import Procedure
from sparkfleet.release.plan import Change, Conclusion, Cost, Item, Note, Problem, Run, role
from sparkfleet.release.steps import names
from sparkfleet.remote.parallel import each
from sparkfleet.serving import repairs, restarting, upkeep
from sparkfleet.serving.stopping import is_paused
from sparkfleet.system import sbsa
from sparkfleet_runtime.node.state import Deployment
from sparkfleet_runtime.wording import grouped


@role("Maintenance")
def update(run: Run) -> Iterator[Item]:
    """Each host has the packages and the firmware that are on offer, and what served serves again.

    Example, as a deploy file:

        from sparkfleet import maintenance
        from sparkfleet.release.apply import apply

        apply(maintenance.update)
    """
    offers = each(run.clusters, _observe)
    agenda = Agenda()
    for cluster, hosts in zip(run.clusters, offers, strict=True):
        yield from _plan(run, cluster, hosts, agenda)


def _observe(cluster: Cluster) -> list[Host]:
    nodes = cluster.nodes if cluster.complete else []
    return each(nodes, partial(Host.observe, stack=cluster.stack))


def _plan(run: Run, cluster: Cluster, hosts: list[Host], agenda: Agenda) -> Iterator[Item]:
    if not cluster.complete:
        found = f"All hosts of {cluster.name} are updated together"
        yield Problem(None, None, f"{found}. Name them all in --limit, or none.")
        return
    seen = Observed(cluster)
    other = upkeep.other_root(seen)
    if other and not other["is_stopped"]:
        yield Problem(None, None, f"{cluster.name} runs from {other['path']}. Set sparkfleet_root to that.")
        return
    if objection := judging.objection_to_driver(hosts):
        yield Note(f"{cluster.name} keeps its kernel and driver: {objection}.")
        hosts = [host.without_driver() for host in hosts]
    yield from _notes(hosts, wording.omissions)

    was_paused = is_paused(seen)
    if not (was_paused or any(host.has_work or host.needs_reboot_for for host in hosts)):
        yield from _nothing_to_do(cluster, hosts)
        return
    yield from _notes(hosts, judging.blind_spots)
    # A host of an earlier cluster may be the jump host to these, and have rebooted by then.
    agenda.add(lambda: each(cluster.nodes, lambda node: node.open()))
    resumes = was_paused or seen.state["wanted"] == "running"
    launch = seen.state["current"] if resumes else None
    yield from judging.problems(hosts, resumes)
    if resumes and (refusal := restarting.refusal(seen)):
        yield Problem(None, None, refusal)
    elif not resumes and any(survey["running"] for survey in seen.surveys.values()):
        found = f"{cluster.name} does not serve, yet a rank runs on its hosts"
        yield Problem(None, None, f"{found}. Run deploys/stop.py first.")
    elif launch:
        yield from readiness.fabric_faults(cluster, launch, any(host.reboots for host in hosts))
        # Ranks that serve now may be unable to start again.
        yield from _in_turn(repairs.of_launch(run, cluster, launch), agenda)
        yield from _in_turn(upkeep.unit_changes(seen), agenda)
    procedure = Procedure(run, cluster, hosts, launch, was_paused)
    if any(host.has_work for host in hosts):
        yield from _download(hosts, procedure, agenda)
        if launch and not was_paused:
            summary = "let running requests finish, and stop serving"
            yield Change(cluster.nodes, summary, agenda.add(procedure.stop), cost=Cost(restart=True))
        yield from _install(hosts, procedure, agenda)
    yield _finish(cluster, seen, launch, procedure, agenda)


def _in_turn(items: Iterable[Item], agenda: Agenda) -> Iterator[Item]:
    for item in items:
        yield replace(item, action=agenda.add(item.action)) if isinstance(item, Change) else item


def _notes(hosts: list[Host], find: Callable[[Host], Iterator[str]]) -> Iterator[Note]:
    alike = grouped((host.node, text) for host in hosts for text in find(host))
    for text, nodes in alike.items():
        yield Note(f"{names(nodes)}: {text}")


def _nothing_to_do(cluster: Cluster, hosts: list[Host]) -> Iterator[Item]:
    """A host that could not look must not pass for one that is up to date."""
    for host in hosts:
        yield from (Problem(host.node, None, text) for text in judging.blind_spots(host))
    yield Conclusion(f"{cluster.name} has no updates to take.")
    if asking := [host.node for host in hosts if host.is_asked_to_reboot]:
        yield Conclusion(wording.reboot_wanted(asking))


def _download(hosts: list[Host], procedure: Procedure, agenda: Agenda) -> Iterator[Item]:
    # A reset in the middle of an install would leave apt broken.
    for items in each(hosts, lambda host: list(sbsa.plan(host.node))):
        yield from _in_turn(items, agenda)
    download = agenda.add(procedure.download)
    for host in hosts:
        if size := host.forecast["download_bytes"]:
            yield Change([host.node], "download the packages", download, cost=Cost(download_bytes=size))


def _install(hosts: list[Host], procedure: Procedure, agenda: Agenda) -> Iterator[Change]:
    install = agenda.add(procedure.update)
    for host in hosts:
        if host.installs:
            cost = Cost(download_bytes=sum(device["download_bytes"] for device in host.devices))
            yield Change([host.node], wording.summary(host), install, wording.listing(host), cost=cost)
    rebooting = [host for host in hosts if host.reboots]
    order = f"; {procedure.first.node} goes first, alone" if len(rebooting) > 1 else ""
    for host in rebooting:
        reasons = wording.together(host.needs_reboot_for) or "updated packages that ask for it"
        yield Change([host.node], f"reboot, for {reasons}{order}", install, cost=Cost(reboot=True))


def _finish(
    cluster: Cluster, seen: Observed, launch: Deployment | None, procedure: Procedure, agenda: Agenda
) -> Change:
    finish = agenda.add(procedure.finish)
    if not launch:
        return Change(cluster.nodes, "check the hosts; serving is not started", finish)
    checked = (
        "the hosts, the fabric and the release" if procedure.checks_release else "the hosts and the fabric"
    )
    summary = f"check {checked}, then start and prove {seen.described(launch).title}"
    if is_paused(seen):
        summary += ", which an earlier maintain.py stopped"
    return Change(cluster.nodes, summary, finish, cost=Cost(start=is_paused(seen)))
