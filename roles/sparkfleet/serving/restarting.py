"""Starting and proving the launch that the nodes have on record, whatever the inventory says by now.

It is a trial like any other. Since the launch stays the same, so does the one that a rollback goes to.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from pyinfra.context import ctx_state

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.plan import Change, Cost, Item, Problem, Run
from sparkfleet.serving import repairs, upkeep, wording
from sparkfleet.serving.attempt import Attempt
from sparkfleet.serving.switch import Switch, needs_all
from sparkfleet.site.host_settings import read_values
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node.state import Cause, Deployment, launch_part
from sparkfleet_runtime.wording import some


def require_sound_options() -> None:
    """A wrong value gives way to the default, which may cut off requests that were meant to finish."""
    typed = ctx_state.get().inventory.get_override_data() if ctx_state.isset() else {}
    _, mistakes = read_values(typed)
    if mistakes:
        raise InputError("\n".join(mistakes))


def plan(run: Run, cluster: Cluster, seen: Observed) -> Iterator[Item]:
    if message := refusal(seen) or _why_stopped(seen):
        if len(run.clusters) > 1:
            message += " To restart the other clusters, name their hosts or groups in --limit."
        yield Problem(None, None, message)
        return
    current = seen.state["current"]
    assert current, "a cluster that has never served is refused"
    members = _members(seen, current)
    yield from upkeep.root_faults(members)
    yield from repairs.of_launch(run, members, current)
    yield from (change for change in upkeep.unit_changes(seen) if change.nodes[0] in members.nodes)
    title = seen.described(current).title
    summary = f"drain, start and prove {title} as it is on record; serving restarts"
    if seen.head and seen.phase == "down":
        summary = f"start {title} again after the watchdog gave up ({seen.reports[seen.head]['reason']})"
    yield Change(members.nodes, summary, partial(start_recorded, run, cluster), cost=Cost(restart=True))


def refusal(seen: Observed) -> str | None:
    """Why the launch on record cannot be started on these hosts."""
    cluster, current, tried = seen.cluster, seen.state["current"], seen.state["trial"]
    if tried and not (current and launch_part(tried) == launch_part(current)):
        return (
            f"{cluster.name} is in a switch, which restarts it. Run again when deploys/status.py says that "
            "it has ended, or end it with deploys/rollback.py."
        )
    if not current:
        return f"{cluster.name} has never served. Run deploys/serve.py first."
    owners = seen.placement(current)
    if missing := [address for address, node in owners.items() if not node]:
        if not cluster.complete:
            return needs_all(cluster)
        return (
            f"{cluster.name} has a rank at {some(missing)}, and no host of the inventory has that address. "
            "Put the host back and check its cable, or run deploys/serve.py to serve on the present hosts."
        )
    for node in filter(None, owners.values()):
        survey = seen.surveys[node]
        if node in seen.strangers or not (survey["state"]["serial"] or survey["damage"]):
            return f"{node} is new to {cluster.name}, or has lost its state. Run deploys/serve.py."
    head = owners[current["addresses"][0]]
    if head and current.get("tls") and not seen.surveys[head]["certificate"]:
        return f"{head} has lost the TLS certificate, and could not start again. Run deploys/access.py first."
    return None


def start_recorded(run: Run, cluster: Cluster, cause: Cause = "restart", changes: Sequence[str] = ()) -> None:
    """Drains the ranks if they serve, and starts them anew. Raises unless the launch is proved.

    A cluster that was stopped is started too, and stays stopped if that fails. `cause` and `changes` go
    into its history.
    """
    seen = Observed(cluster)
    if message := refusal(seen):
        raise SparkfleetError(message)
    assert seen.state["current"], "a cluster that has never served is refused"
    switch = Switch(run, _members(seen, seen.state["current"]))
    switch.close_trial("another restart ended the trial")
    current, policy = switch.state["current"], switch.state["policy"]
    assert current and policy, "a launch that was proved has left its policy"
    Attempt(switch, switch.seen.described(current), policy, cause, changes).carry_out()
    run.conclude(wording.conclusion(switch.seen, switch.state["current"] or current))


def _why_stopped(seen: Observed) -> str | None:
    if seen.state["wanted"] == "stopped":
        return f"{seen.cluster.name} is stopped, so there is nothing to restart. deploys/serve.py starts it."
    return None


def _members(seen: Observed, launch: Deployment) -> Cluster:
    """The hosts that the launch runs on, by rank. One that was added to the inventory since is left alone."""
    nodes = list(filter(None, seen.placement(launch).values()))
    members = {node.name: seen.cluster.members[node.name] for node in nodes}
    return replace(seen.cluster, members=members, nodes=nodes, unreachable={})
