from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from sparkfleet import monitoring
from sparkfleet.cluster import health
from sparkfleet.cluster.cluster import Cluster, count_hosts
from sparkfleet.cluster.described import Described
from sparkfleet.cluster.launch import launch_of, policy_of
from sparkfleet.cluster.observed import Observed
from sparkfleet.cluster.profiles import named
from sparkfleet.cluster.put_off import Hold, PutOff
from sparkfleet.cluster.speedups import Failures, Verdict
from sparkfleet.cluster.values import Cell, KnownDrafter, StagedArtifact, StagedRelease
from sparkfleet.release.plan import Change, Conclusion, Cost, Item, Note, Problem, Run, role
from sparkfleet.remote.parallel import each
from sparkfleet.serving import (
    abandoned,
    admission,
    differences,
    fast_launch,
    forgetting,
    going_back,
    members,
    repairs,
    restarting,
    stopping,
    upkeep,
    waiting,
    wording,
)
from sparkfleet.serving.attempt import Attempt, can_join
from sparkfleet.serving.fast_launch import Choice
from sparkfleet.serving.switch import Switch, needs_all
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node.builds.stamps import ENGINE
from sparkfleet_runtime.node.state import (
    NO_PROFILE,
    Launch,
    Policy,
    launch_part,
    profile_of,
    selection_part,
)

_UNKNOWN = "(known once its files are hashed)"
_IF_A_CHECK_FAILS = "serving restarts only if a speed-up now fails its check"


@role("Serving")
def serve(run: Run) -> Iterator[Item]:
    yield from _per_cluster(run, _serve)


@role("Serving")
def upgrade(run: Run) -> Iterator[Item]:
    yield from _per_cluster(run, _upgrade)


@role("Rollback", needs_profile=False)
def rollback(run: Run) -> Iterator[Item]:
    yield from _per_cluster(run, going_back.plan)


# An older install would start the launch without the fields that it does not know.
@role("Restart", needs_settings=False, needs_profile=False, needs_version=True)
def restart(run: Run) -> Iterator[Item]:
    restarting.require_sound_options()
    yield from _per_cluster(run, restarting.plan)


@role("Stop", needs_all=False, needs_settings=False)
def stop(run: Run) -> Iterator[Item]:
    items = list(_per_cluster(run, stopping.plan))
    yield from items
    out_of_reach = [item.cluster.name for item in items if isinstance(item, stopping.OutOfReach)]
    if silent := ", ".join(out_of_reach):
        # It comes last and is no Problem, so that the clusters that answer are stopped.
        yield Change(run.nodes, f"then fail, since {silent} cannot be stopped", partial(_not_stopped, silent))


@role("Forget a profile", needs_settings=False)
def forget(run: Run) -> Iterator[Item]:
    yield from _per_cluster(run, forgetting.plan)
    yield from forgetting.unknown_name(run)


def _not_stopped(clusters: str) -> None:
    raise SparkfleetError(
        f"No host that {clusters} serves on answers, so it may still serve. Run again when one does."
    )


def _per_cluster(run: Run, planner: Callable[[Run, Cluster, Observed], Iterator[Item]]) -> Iterator[Item]:
    """Planned side by side. Their switches then run one at a time."""

    def plan(cluster: Cluster) -> list[Item]:
        seen = Observed(cluster)
        return [*upkeep.history(seen), *planner(run, cluster, seen)]

    for items in each(run.clusters, plan):
        yield from items


def _serve(run: Run, cluster: Cluster, seen: Observed) -> Iterator[Item]:
    if not cluster.nodes:
        return
    yield from upkeep.root_change(cluster, seen)
    verdict = run.find(Verdict, cluster)
    due = bool(verdict and verdict.due)
    failures = verdict.failures if verdict else None
    put_off = run.find(PutOff, cluster)
    late = put_off.planned if put_off else []
    # The plan counts on a check that is still to come.
    choice = _choose(run, cluster, seen, {} if due or ENGINE in late else failures)
    launch, wanted, current = choice.launch, choice.described, seen.state["current"]
    yield from (Problem(None, None, refusal) for refusal in choice.wish.refusals)
    yield from fast_launch.describe(cluster, choice, current, due)
    yield from map(Note, fast_launch.held_chunk(run, cluster))
    yield from _speedup_cells(cluster, seen, choice)
    if not cluster.complete:
        yield from admission.in_a_part(cluster, seen)
        yield from _part_of_a_cluster(cluster, seen, choice)
        return
    if refusal := _returning(cluster, seen, wanted):
        yield Problem(None, None, refusal)
    release, policy = run.find(StagedRelease, cluster), policy_of(run, cluster)
    yield from upkeep.unit_changes(seen)
    yield from admission.before_switch(cluster, seen)
    yield from monitoring.changes(run, cluster)
    converge = partial(_converge, run, cluster, choice, policy)
    watchdog = differences.of_settings(seen.state["policy"] or policy, policy)
    diff = differences.as_diff([*_differences(seen, wanted), *watchdog])
    if summary := _switch_needed(seen, wanted, repaired=bool(release and release.repaired)):
        if current:
            yield from repairs.of_fallback(run, seen, current, launch)
        yield from members.notes(seen, launch)
        if late:
            summary = f"drain, check {' and '.join(late)}, then {summary}"
        yield Change(cluster.nodes, summary, converge, diff, cost=upkeep.cost_of_switch(seen))
    elif _is_other_profile(seen, choice):
        yield from members.notes(seen, launch)
        may_restart = due and "speedups" in launch
        effect = _IF_A_CHECK_FAILS if may_restart else "serving does not restart"
        summary = f"record {named(wanted.profile)}, with the same launch; {effect}"
        yield Change(cluster.nodes, summary, converge, diff, cost=Cost(restart=may_restart))
    elif due and launch.get("speedups"):
        summary = "restart serving only if a speed-up now fails its check"
        yield Change(cluster.nodes, summary, converge, diff, cost=Cost(restart=True))
    elif (
        seen.state["policy"] != policy or not seen.agreed or selection_part(current or {}) != choice.selection
    ):
        yield from members.notes(seen, launch)
        effect = "serving does not restart" if seen.is_serving else "then wait for the ranks to serve"
        yield Change(cluster.nodes, f"update the nodes' record; {effect}", converge, diff)
    else:
        yield from _unchanged(run, cluster, seen, launch, converge)
    yield from admission.after_switch(cluster, seen)


def _differences(seen: Observed, wanted: Described, to_keep: bool = False) -> list[str]:
    current = seen.state["current"]
    return differences.between(seen.described(current), wanted, to_keep) if current else []


def _is_other_profile(seen: Observed, choice: Choice) -> bool:
    current = seen.state["current"]
    return current is not None and profile_of(current) != profile_of(choice.selection)


def _unchanged(
    run: Run, cluster: Cluster, seen: Observed, launch: Launch, converge: Callable[[], None]
) -> Iterator[Item]:
    if seen.is_serving and seen.head and seen.active:
        found = health.examine(cluster, seen.head, seen.reports, launch, run.sleep)
        yield found
        # A run that only looks cannot wait for a compile to end.
        if found.makes_progress or (found.works and run.dry):
            doing = "answered a completion" if found.answers else f"is {found.message}"
            yield Note(f"{cluster.name} {doing}; serving does not restart")
            yield Conclusion(wording.conclusion(seen, seen.active))
            return
    yield Change(cluster.nodes, "wait for a completion from the ranks, which gave none just now", converge)


def _choose(run: Run, cluster: Cluster, seen: Observed, failures: Failures) -> Choice:
    if not (artifact := run.find(StagedArtifact, cluster)):
        raise InputError("This deploy needs artifacts.sync among its earlier roles.")
    plain = launch_of(run, cluster, artifact.identify() or _UNKNOWN)
    return fast_launch.choose(run, cluster, plain, _drafter(run, cluster), failures, seen.state["current"])


def _drafter(run: Run, cluster: Cluster) -> str | None:
    drafter = run.find(KnownDrafter, cluster)
    return (drafter.identify() or _UNKNOWN) if drafter else None


def _speedup_cells(cluster: Cluster, seen: Observed, choice: Choice) -> Iterator[Cell]:
    """What is left out for a reason is no drift, so it is told and not marked."""
    if not (deployed := seen.state["trial"] or seen.state["current"]):
        return
    text = ", ".join(deployed.get("speedups", ["none"]))
    for node in cluster.nodes:
        yield Cell(cluster, node, "speedups", text, detail=" ".join(choice.absences()))


def _upgrade(run: Run, cluster: Cluster, seen: Observed) -> Iterator[Item]:
    if upkeep.other_root(seen) and not seen.state["current"]:
        yield from upkeep.root_change(cluster, seen)
    if not seen.state["current"]:
        yield Problem(None, None, f"{cluster.name} has never served. Run deploys/serve.py first.")
    elif seen.state["wanted"] == "stopped":
        wanted = cluster.profile.name if cluster.profile else NO_PROFILE
        selecting = "" if wanted == seen.profile else f" with --data sparkfleet_profile={wanted}"
        start = f"deploys/serve.py{selecting} starts what is staged"
        yield Note(f"{cluster.name} was stopped and stays so. {start}.")
        yield from admission.while_stopped(cluster, seen)
        yield from monitoring.changes(run, cluster)
    else:
        yield from _serve(run, cluster, seen)


def _part_of_a_cluster(cluster: Cluster, seen: Observed, choice: Choice) -> Iterator[Item]:
    def refuse() -> None:
        raise SparkfleetError(f"These hosts are staged, and nothing was switched. {needs_all(cluster)}")

    # The addresses cannot be worked out from some of the nodes.
    known = {name: seen.active[name] for name in ("addresses", "ring")} if seen.active else {}
    wanted = replace(choice.described, launch=launch_part({**choice.launch, **known}))
    if _switch_needed(seen, wanted) or _is_other_profile(seen, choice):
        yield Change(cluster.nodes, "refuse to switch, without all nodes", refuse)


def _returning(cluster: Cluster, seen: Observed, wanted: Described) -> str | None:
    """Why this launch may not start, if a rollback has left it."""
    found = abandoned.find(seen.state["abandoned"], wanted.launch)
    if not found or cluster.settings.release_retry:
        return None
    profile = f", with the profile {cluster.profile.name}," if cluster.profile else ""
    return (
        f"rollback.py took {cluster.name} away from {abandoned.describe(found, wanted)}, and the inventory "
        f"and the stack{profile} describe that. Put them back or mend them. To try it again as it is, add "
        f"{abandoned.RETRY}."
    )


def _switch_needed(seen: Observed, wanted: Described, repaired: bool = False) -> str | None:
    """What the switch would do, if there has to be one."""
    if not seen.active:
        return f"start {wanted.title} on {count_hosts(len(seen.cluster.members))}, and wait for a completion"
    if seen.state["trial"]:
        return f"settle an interrupted switch on {wanted.title}; serving may restart"
    if launch_part(seen.active) != wanted.launch:
        news = wanted.news_since(seen.described(seen.active))
        return f"switch to {news}, or back if it fails; serving restarts"
    if repaired or seen.is_outdated:
        return "load the repaired files; serving restarts"
    if seen.head and seen.phase == "down":
        return f"start again after the watchdog gave up ({seen.reports[seen.head]['reason']})"
    return None


def _converge(run: Run, cluster: Cluster, planned: Choice, policy: Policy) -> None:
    """Looks again: staging may have taken hours."""
    verdict, put_off = run.find(Verdict, cluster), run.find(PutOff, cluster)
    failures = verdict.settle() if verdict else None
    late = put_off.still_due() if put_off else []
    switch = Switch(run, cluster)
    wanted = _final_launch(run, switch.seen, planned, {} if ENGINE in late else failures)

    def check(hold: Hold) -> Described:
        assert put_off
        return _final_launch(run, switch.seen, planned, put_off.perform(hold))

    if late or not can_join(switch, wanted, policy):
        switch.close_trial("another deploy ended the trial")
    if _switch_needed(switch.seen, wanted):
        cause = differences.cause_of(switch.seen, wanted)
        Attempt(switch, wanted, policy, cause).carry_out(check if late else None)
        upkeep.prune(cluster, switch.state)
    elif switch.seen.active:
        _record_without_restart(switch, wanted, policy)
        waiting.for_service(run, cluster, switch.seen.active, policy)
    serving = switch.state["current"]
    assert serving, "a launch has just been proved, or has been seen to serve"
    run.conclude(wording.conclusion(switch.seen, serving))


def _record_without_restart(switch: Switch, wanted: Described, policy: Policy) -> None:
    of_profile = _differences(switch.seen, wanted, to_keep=True)
    of_watchdog = differences.of_settings(switch.state["policy"] or policy, policy)
    if of_profile or of_watchdog:
        switch.note("profile" if of_profile else "settings", [*of_profile, *of_watchdog], wanted)
    switch.select(wanted.selection)
    switch.record(policy=policy)


def _final_launch(run: Run, seen: Observed, planned: Choice, failures: Failures) -> Described:
    choice = _choose(run, seen.cluster, seen, failures)
    for line in choice.absences():
        if line not in planned.absences():
            run.warn(line)
    # A model on the Hub has its id only now.
    if refusal := _returning(seen.cluster, seen, choice.described):
        raise SparkfleetError(refusal)
    return choice.described
