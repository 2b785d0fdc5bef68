"""Whether the hosts can run the launch that served, as the roles of a deploy judge it."""

from collections.abc import Iterator
from dataclasses import replace

from sparkfleet import artifacts, checks, fabric
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.cluster.values import StagedRelease
from sparkfleet.cuda.role import raise_unless_skipped
from sparkfleet.release import steps
from sparkfleet.release.plan import Change, Problem, Run
from sparkfleet_runtime.node.state import Launch


def fabric_faults(cluster: Cluster, launch: Launch, before_reboot: bool = False) -> Iterator[Problem]:
    """What the fabric's role would change may be an address that no file holds, and that a reboot loses."""
    items = list(fabric.links.plan(Run([cluster], dry=True)))
    yield from (item for item in items if isinstance(item, Problem))
    if len(launch["addresses"]) != len(cluster.members):
        yield Problem(None, None, f"{cluster.name} served on other hosts. Run deploys/serve.py first.")
    elif gone := Observed(cluster).unplaced(launch):
        remedy = "Check the cables, and run deploys/serve.py."
        yield Problem(None, None, f"No node has {gone[0]}, at which {cluster.name} served. {remedy}")
    elif before_reboot and any(isinstance(item, Change) for item in items):
        found = f"{cluster.name}'s fabric is not as a deploy leaves it, and may not last through a reboot"
        yield Problem(None, None, f"{found}. Run deploys/serve.py first.")


def check_release(cluster: Cluster, launch: Launch) -> None:
    """Runs the early checks that are due on the release that served, whichever the stack describes by now.

    Their verdicts lapse with the driver, and without one a rank would take a slower expert backend.
    """
    as_served = {"engine_env": launch["env"], "backend": launch["backend"]}
    members = {name: settings.model_copy(update=as_served) for name, settings in cluster.members.items()}
    cluster = replace(cluster, members=members)
    run = Run([cluster], dry=False, items=[StagedRelease(cluster, launch["release"])])
    *_, step = steps.plan(run, [fabric.links, artifacts.model, checks.release], lenient=False)
    raise_unless_skipped(run, [item for item in step.items if isinstance(item, Problem)])
    for change in step.changes:
        run.say(f"    {change.summary[0].upper()}{change.summary[1:]}")
        change.action()
