"""Plans a stop, which goes on with as many nodes as answer."""

from collections.abc import Iterator

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.cluster.values import Value
from sparkfleet.release.plan import Change, Cost, Item, Note, Run
from sparkfleet.serving.switch import Switch
from sparkfleet_runtime.node.serving import control, decide

FOR_MAINTENANCE = "for maintenance"  # the reason that its stop has in the history


class OutOfReach(Value):
    """No node answers that the cluster needs in order to serve."""


def plan(run: Run, cluster: Cluster, seen: Observed) -> Iterator[Item]:
    is_in_reach = not cluster.unreachable or _reaches_a_member(seen)
    for reason in cluster.unreachable.values():
        yield Note(f"{reason} Its rank cannot serve without the others." if is_in_reach else reason)
    if not is_in_reach:
        yield OutOfReach(cluster)
    # Without a stop of the owner's on record, the next maintenance would start what an earlier one stopped.
    if any(map(_may_serve, seen.surveys.values())) or is_paused(seen):
        summary = "stop serving, until deploys/serve.py is run"
        yield Change(cluster.nodes, summary, lambda: Switch(run, cluster).stop(), cost=Cost(stop=True))
    elif is_in_reach:
        yield Note(f"{cluster.name} is stopped")


def is_paused(seen: Observed) -> bool:
    """Whether it was maintenance that stopped the cluster, and no other deploy has had a say since."""
    if seen.state["wanted"] != "stopped":
        return False
    for event in reversed(seen.state.get("history", [])):
        if event["cause"] != "maintenance":
            return event["cause"] == "stop" and event["changes"] == [FOR_MAINTENANCE]
    return False


def _reaches_a_member(seen: Observed) -> bool:
    """A host that was only added to the inventory can stop nothing."""
    if any(survey["damage"] for survey in seen.surveys.values()):
        return True
    if not decide.is_named(seen.stored, seen.cluster.name):
        return False
    launches = [launch for launch in (seen.stored["current"], seen.stored["trial"]) if launch]
    return bool(launches) and all(any(seen.placement(launch).values()) for launch in launches)


def _may_serve(survey: control.ServingStatus) -> bool:
    return survey["running"] or survey["state"]["wanted"] == "running" or bool(survey["damage"])
