"""Plans a rollback."""

from collections.abc import Iterator
from functools import partial

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.plan import Change, Item, Problem, Run
from sparkfleet.remote.parallel import each
from sparkfleet.serving import abandoned, repairs, upkeep, wording
from sparkfleet.serving.switch import Switch, launch_part, needs_all
from sparkfleet_runtime.node.serving import api
from sparkfleet_runtime.node.state import Deployment, Launch, Policy
from sparkfleet_runtime.node.system import root


def plan(run: Run, cluster: Cluster, seen: Observed) -> Iterator[Item]:
    target = _target(cluster, seen)
    policy = seen.state["policy"]
    shown = seen.active or seen.state["current"]
    if not (target and policy and shown):
        yield Problem(None, None, _no_target(cluster, seen))
        return
    if not cluster.complete:
        yield Problem(None, None, needs_all(cluster))
        return
    launch = launch_part(target)
    left = launch_part(shown)
    for node, faults in zip(cluster.nodes, each(cluster.nodes, lambda n: n.call(root.faults)), strict=True):
        yield from (Problem(node, None, fault) for fault in faults)
    if api.is_public(launch) and not cluster.settings.api_key:
        yield Problem(
            None, None, f"{cluster.name} would listen on {launch['api_host']}. Set sparkfleet_api_key."
        )
    yield from repairs.of_launch(run, cluster, launch)
    yield from upkeep.unit_changes(seen)
    if cluster.settings.api_key:
        yield from upkeep.key_changes(cluster, seen)
    summary = f"go back to release {launch['release']}; serving restarts"
    go_back = partial(_go_back, run, cluster, left, launch, policy)
    yield Change(cluster.nodes, summary, go_back, wording.settings_diff("launch", left, launch))


def _target(cluster: Cluster, seen: Observed) -> Deployment | None:
    current, previous = seen.state["current"], seen.state["previous"]
    if seen.state["trial"]:
        # After an interrupted switch, what served before is still on record as current.
        candidates = [current, previous]
    elif previous and not seen.is_serving:
        # The stack may describe what a rollback left, so nothing else could start this launch again.
        candidates = [previous, current]
    else:
        candidates = [previous]
    traits = [] if cluster.settings.release_retry else seen.state.get("abandoned", [])
    for candidate in candidates:
        if candidate and not abandoned.find(traits, candidate):
            return candidate
    return None


def _no_target(cluster: Cluster, seen: Observed) -> str:
    previous = seen.state["previous"]
    if not (found := previous and abandoned.find(seen.state.get("abandoned", []), previous)):
        return f"{cluster.name} has nothing to go back to: no earlier release has served."
    return (
        f"{cluster.name} has gone back already, from {abandoned.describe(found)}, and nothing earlier is on "
        "record. To go further, pin the older version and run deploys/upgrade.py. To return to what it "
        f"left, add {abandoned.RETRY}."
    )


def _go_back(run: Run, cluster: Cluster, left: Launch, launch: Launch, policy: Policy) -> None:
    trait = abandoned.trait(left, launch)
    Switch(run, cluster).to(launch, policy, compare=False, abandon=trait)
    run.conclude(wording.endpoint(cluster, launch))
    if trait:
        run.conclude(
            f"serve.py and upgrade.py now refuse {abandoned.describe(trait)}. If the inventory or the stack "
            "still describe it, put them back or mend them."
        )
