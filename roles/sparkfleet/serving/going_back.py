"""Plans a rollback."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

from sparkfleet.cluster.cluster import Cluster, count_hosts
from sparkfleet.cluster.described import Described
from sparkfleet.cluster.observed import Observed
from sparkfleet.cluster.profiles import named
from sparkfleet.release.plan import Change, Item, Note, Problem, Run
from sparkfleet.serving import abandoned, admission, differences, members, repairs, upkeep, waiting, wording
from sparkfleet.serving.attempt import Attempt
from sparkfleet.serving.switch import Switch, needs_all
from sparkfleet_runtime.node.serving import decide
from sparkfleet_runtime.node.state import Deployment, Launch, Policy, launch_part

# The parts of a launch that describe its nodes.
_OF_THE_NODES = ("addresses", "ring", "rdma", "cuda_home", "by_rank")


def plan(run: Run, cluster: Cluster, seen: Observed) -> Iterator[Item]:
    if other := upkeep.other_root(seen):
        yield Problem(
            None, None, f"{cluster.name} was deployed under {other['path']}. Set sparkfleet_root to that."
        )
        return
    target = _target(cluster, seen)
    policy = seen.state["policy"]
    current = seen.state["current"]
    if not (target and policy and current):
        yield Problem(None, None, _no_target(cluster, seen))
        return
    if not cluster.complete:
        yield Problem(None, None, needs_all(cluster))
        return
    left = seen.described(_unwanted(seen) or current)
    launch = launch_part(target)
    if len(launch["addresses"]) != len(cluster.members):
        yield Problem(None, None, _other_size(cluster, launch))
        return
    if gone := seen.unplaced(launch):
        launch = _on_the_nodes_of(current, launch)
        if refusal := _cannot_move(seen, gone[0], launch, launch_part(current)):
            yield Problem(None, None, refusal)
            return
        yield Note(f"No node has {gone[0]} any more, so the earlier launch runs on the present nodes")
    yield from upkeep.root_faults(cluster)
    yield from repairs.of_launch(run, cluster, launch)
    yield from upkeep.unit_changes(seen)
    yield from admission.before_rollback(cluster, seen, launch)
    yield from members.notes(seen, launch)
    effect = "serving may restart" if launch == launch_part(current) else "serving restarts"
    wanted = replace(seen.described(target), launch=launch)
    profile = "" if wanted.profile == left.profile else f", and to {named(wanted.profile)}"
    yield Change(
        cluster.nodes,
        f"go back to {wanted.title}{profile}; {effect}",
        partial(_go_back, run, cluster, left, wanted, policy),
        differences.as_diff(differences.between(left, wanted)),
        cost=upkeep.cost_of_switch(seen),
    )


def _unwanted(seen: Observed) -> Deployment | None:
    """The unproved launch of an interrupted switch. An interrupted rollback is one to finish instead."""
    unproved, terms, current = seen.unproved, seen.stored["terms"], seen.stored["current"]
    if not (unproved and terms) or terms["abandon"]:
        return None
    # An interrupted restart has tried nothing new, and must not use up the rollback.
    return None if current and launch_part(current) == launch_part(unproved) else unproved


def _target(cluster: Cluster, seen: Observed) -> Deployment | None:
    current, previous = seen.state["current"], seen.state["previous"]
    if _unwanted(seen):
        candidates = [current, previous]
    elif previous and not seen.is_serving:
        # The stack may describe what a rollback left, so nothing else could start this launch again.
        candidates = [previous, current]
    else:
        candidates = [previous]
    traits = [] if cluster.settings.release_retry else seen.state["abandoned"]
    for candidate in candidates:
        if candidate and not abandoned.find(traits, candidate):
            return candidate
    return None


def _no_target(cluster: Cluster, seen: Observed) -> str:
    previous = seen.state["previous"]
    if not (previous and (found := abandoned.find(seen.state["abandoned"], previous))):
        return f"{cluster.name} has nothing to go back to: no earlier release has served."
    left = abandoned.describe(found, seen.described(previous))
    return (
        f"{cluster.name} has gone back already, from {left}, and nothing earlier is on "
        "record. To go further, pin the older version and run deploys/upgrade.py. To return to what it "
        f"left, add {abandoned.RETRY}."
    )


def _other_size(cluster: Cluster, launch: Launch) -> str:
    ran_on = count_hosts(len(launch["addresses"]))
    return (
        f"The earlier launch ran on {ran_on}, and the inventory gives {cluster.name} {len(cluster.members)}. "
        "Put its hosts back as they were, and run deploys/serve.py. To go back to its release or model on "
        "the present hosts, pin that and run deploys/upgrade.py."
    )


def _on_the_nodes_of(current: Launch, launch: Launch) -> Launch:
    kept = {name: value for name, value in launch.items() if name not in _OF_THE_NODES}
    taken = {name: value for name, value in current.items() if name in _OF_THE_NODES}
    return cast(Launch, kept | taken)


def _cannot_move(seen: Observed, gone: str, moved: Launch, current: Launch) -> str | None:
    cause = f"The earlier launch needs a node at {gone}, and no node has that address"
    if len(moved["addresses"]) != len(seen.cluster.members) or seen.unplaced(moved):
        return f"{cause}. Check the cables. If a node was replaced, run deploys/serve.py."
    if moved == current:
        return f"{cause}. It differs in nothing else. Pin the older version and run deploys/upgrade.py."
    return None


def _go_back(run: Run, cluster: Cluster, left: Described, wanted: Described, policy: Policy) -> None:
    launch = wanted.launch
    trait = abandoned.trait(left.launch, launch)
    switch = Switch(run, cluster)
    switch.close_trial("rollback.py ended the trial")
    active = switch.seen.active
    if active and launch_part(active) == launch and switch.seen.phase != "down":
        # The nodes have gone back by themselves, or are doing so.
        switch.select(wanted.selection)
        switch.note("rollback", differences.between(left, wanted, to_keep=True), wanted)
        switch.record(abandoned=decide.abandoning(switch.state["abandoned"], trait, launch))
        waiting.for_service(run, cluster, active, policy)
    else:
        Attempt(switch, wanted, policy, "rollback", abandon=trait).carry_out()
    head = switch.seen.placement(launch)[launch["addresses"][0]]
    serving = switch.state["current"]
    assert serving, "a launch has just been proved, or has been seen to serve"
    run.conclude(wording.conclusion(switch.seen, serving, head))
    if trait:
        run.conclude(
            f"serve.py and upgrade.py now refuse {abandoned.describe(trait, left)}. If the inventory or the "
            "stack still describe it, put them back or mend them."
        )
