"""What serving needs beside the ranks, and changes without restarting them."""

from collections.abc import Iterator

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.diffs import text_diff
from sparkfleet.release.plan import Change, Cost, Note, Problem
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node.artifacts import store
from sparkfleet_runtime.node.builds import releases
from sparkfleet_runtime.node.serving import control, staged, tls, units
from sparkfleet_runtime.node.state import State, files_of
from sparkfleet_runtime.node.system import root


def history(seen: Observed) -> Iterator[Note]:
    """What has happened since the last deploy."""
    if story := seen.story():
        yield Note(story)
    for node, survey in seen.surveys.items():
        for damage in survey["damage"]:
            yield Note(f"{node}: {damage}")


def cost_of_switch(seen: Observed) -> Cost:
    return Cost(restart=True) if seen.active else Cost(start=True)


def other_root(seen: Observed) -> control.OtherRoot | None:
    """Where nodes differ, one that is not stopped counts."""
    others = filter(None, (survey["other_root"] for survey in seen.surveys.values()))
    return min(others, key=lambda other: other["is_stopped"], default=None)


def root_change(cluster: Cluster, seen: Observed) -> Iterator[Problem | Note]:
    """Releases hold their own paths, so a new root starts with nothing."""
    if not (other := other_root(seen)):
        return
    afresh = (
        "The new root has its own releases and state, so neither a failed start nor rollback.py goes back"
    )
    if other["is_stopped"]:
        yield Note(f"{cluster.name} moves away from {other['path']}, which is left as it is. {afresh}")
    else:
        remedy = "To move, run deploys/stop.py first. To stay, set sparkfleet_root back"
        yield Problem(None, None, f"{cluster.name} runs from {other['path']}. {afresh}. {remedy}.")


def root_faults(cluster: Cluster) -> Iterator[Problem]:
    """For a deploy without the hosts' checks, since root runs code from there."""
    found = each(cluster.nodes, lambda node: node.call(root.faults))
    for node, faults in zip(cluster.nodes, found, strict=True):
        yield from (Problem(node, None, fault) for fault in faults)


def unit_changes(seen: Observed) -> Iterator[Change]:
    for node, survey in seen.surveys.items():
        install, wanted = node.action(units.install), units.render(node.layout)
        if survey["units"] != wanted:
            edited = [name for name in wanted if survey["units"][name] not in ("", wanted[name])]
            diff = "\n".join(text_diff(name, survey["units"][name], wanted[name]) for name in edited)
            differing = [name for name in wanted if survey["units"][name] != wanted[name]]
            yield Change([node], f"write {', '.join(differing)}", install, diff)
        elif not survey["watching"]:
            yield Change([node], f"enable and start {units.WATCH}", install)


def prune(cluster: Cluster, state: State) -> None:
    """A drafter that is named stays even if it was left out, or the next deploy would copy it again.

    What is shelved goes by the nodes' record alone, since this checkout may lack a colleague's profile.
    """
    keep = cluster.settings.keep
    launched = [files_of(deployment) for deployment in (state["current"], state["previous"]) if deployment]
    shelved = list(state.get("shelved", {}).values())
    used_releases = [files["release"] for files in launched]
    used_models = [files["artifacts"][0] for files in launched]
    extra_releases = [files["release"] for files in shelved]
    extra_artifacts = [id for files in (*launched, *shelved) for id in files["artifacts"]]

    def on(node: Node) -> None:
        found = node.call(staged.newest, "releases")
        node.call(releases.prune, kept(found, used_releases, extra_releases, keep))
        found = node.call(staged.newest, "artifacts")
        node.call(store.prune, kept(found, used_models, extra_artifacts, keep))
        node.call(tls.prune)

    each(cluster.nodes, on)


def kept(newest: list[str], in_use: list[str], extra: list[str], keep: int) -> list[str]:
    """Those in use, and the newest others until `keep` old ones are left. The extra ones take no place."""
    others = [id for id in newest if id not in extra]
    counted = list(dict.fromkeys([*in_use, *others]))[: max(len(set(in_use)), keep + 1)]
    return list(dict.fromkeys([*counted, *extra]))
