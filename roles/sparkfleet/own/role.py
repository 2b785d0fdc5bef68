from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sparkfleet.own.loading import load
from sparkfleet.release import own_code
from sparkfleet.release.lab_version import lab_of_this_run
from sparkfleet.release.plan import Change, Item, Note, Problem, Role, Run, role


@role("Your roles")
def roles(run: Run) -> Iterator[Item]:
    """Plans each role that `sparkfleet_roles` names, for the hosts that name it."""
    for name in _in_order(run):
        for own in load(lab_of_this_run() or Path(), name):
            for item in own_code.guarded(own).plan(_narrowed(run, name)):
                yield _titled(own, item)


def _in_order(run: Run) -> list[str]:
    """A role that only some hosts have still comes before the roles that follow it in their list."""
    order: list[str] = []
    for node in run.nodes:
        place = len(order)
        for name in reversed(node.settings.roles):
            if name not in order:
                order.insert(place, name)
            place = order.index(name)
    return order


def _narrowed(run: Run, name: str) -> Run:
    clusters = []
    for cluster in run.clusters:
        if nodes := [node for node in cluster.nodes if name in node.settings.roles]:
            clusters.append(replace(cluster, nodes=nodes))
    return Run(clusters, run.dry)


def _titled(own: Role, item: Item) -> Item:
    if isinstance(item, Change):
        return replace(item, summary=f"{own.title}: {item.summary}")
    if isinstance(item, Problem):
        return replace(item, message=f"{own.title}: {item.message}")
    if isinstance(item, Note):
        return replace(item, text=f"{own.title}: {item.text}")
    return item
