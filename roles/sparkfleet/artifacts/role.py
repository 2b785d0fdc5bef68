"""Puts the model, and a drafter if one is named, on every node."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from sparkfleet.artifacts.choice import Choice, announce, choose
from sparkfleet.artifacts.origin import Origin, copies_on
from sparkfleet.artifacts.progress import count_files
from sparkfleet.artifacts.routes import find_routes
from sparkfleet.artifacts.spread import Spread
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.launch import own_arguments
from sparkfleet.cluster.values import Network, StagedArtifact
from sparkfleet.release.plan import Change, Cost, Item, Note, Problem, Run, role
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.site import engine_flags
from sparkfleet_runtime.artifact.integrity import NO_CHAT_TEMPLATE, NO_TOKENIZER
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.artifacts import staging, upkeep
from sparkfleet_runtime.node.artifacts.manifest import size_of
from sparkfleet_runtime.node.gauge import duration
from sparkfleet_runtime.wording import amount, some

_MOST_LEFT_OUT = 20


@role("Artifact")
def sync(run: Run) -> Iterator[Item]:
    for cluster in run.clusters:
        choice = run.find(Choice, cluster)
        remarks: list[Note] = []
        if not choice:  # A deploy need not list `artifacts.model`.
            choice = choose(run, cluster)
            for item in announce(run, choice):
                if isinstance(item, Note):
                    remarks.append(item)
                else:
                    yield item
        yield from choice.problems
        items: list[Item] = []
        if choice.model and all(map(run.skips, choice.problems)):
            try:
                items.extend(_plan_both(run, cluster, choice.model, choice.drafter))
            except SparkfleetError as error:
                items.append(Problem(None, None, str(error)))
        if choice.model:
            remarks += _remarks(cluster, choice.model, choice.drafter)
        # What there is to say of a model is said when it comes.
        has_come = not any(isinstance(item, Change) for item in items)
        yield from (replace(note, routine=has_come) for note in remarks)
        yield from items
        # Also after a problem, so that later roles can plan and the deploy ends on that problem.
        yield StagedArtifact(cluster, choice.model.identify if choice.model else lambda: None)


def _plan_both(run: Run, cluster: Cluster, model: Origin, drafter: Origin | None) -> Iterator[Item]:
    model.hash()
    yield from _plan_upkeep(cluster)
    yield from _plan(run, cluster, model, alone=bool(drafter), is_drafter=False)
    if drafter:
        yield from _plan(run, cluster, drafter, alone=True, is_drafter=True)


def _remarks(cluster: Cluster, model: Origin, drafter: Origin | None) -> Iterator[Note]:
    has_template = engine_flags.last_value(own_arguments(cluster), "--chat-template") is not None
    yield from _notes(model, needless=[NO_CHAT_TEMPLATE] if has_template else [])
    if drafter:
        yield from _notes(drafter, needless=[NO_TOKENIZER, NO_CHAT_TEMPLATE])


def _notes(origin: Origin, needless: list[str]) -> Iterator[Note]:
    for warning in origin.warnings:
        if warning not in needless:
            yield Note(f"{origin.name}: {warning}")
    if origin.left_out:
        names = some(origin.left_out, _MOST_LEFT_OUT)
        yield Note(f"{origin.name}: left out {names}. To send one, name it in sparkfleet_model_include.")


def _plan_upkeep(cluster: Cluster) -> Iterator[Change]:
    """For all that the nodes hold, since a rollback needs an artifact that the inventory no longer names."""
    found = each(cluster.nodes, lambda node: node.call(upkeep.assess))
    for node, chores in zip(cluster.nodes, found, strict=True):
        if not chores:
            continue
        parts = []
        if chores["hash_files"]:
            parts.append(f"hash {count_files(chores['hash_files'])} that may have changed")
        if chores["copy_files"]:
            shared = f"{count_files(chores['copy_files'])} ({amount(chores['copy_bytes'])})"
            parts.append(f"replace {shared} that another folder shares by copies")
        action = node.action(upkeep.carry_out)
        size = chores["copy_bytes"]
        yield Change([node], "; ".join(parts), action, disk_bytes=size, cost=Cost(copy_bytes=size))


def _plan(run: Run, cluster: Cluster, origin: Origin, alone: bool, is_drafter: bool) -> Iterator[Item]:
    """A node receives one artifact at a time. `alone` makes the copy a change to all, which runs alone."""

    def assess(node: Node) -> staging.Needs | None:
        return node.call(staging.assess, origin.files, origin.folders(node), cluster.settings.deep_verify)

    yield from origin.plan()
    needy = {
        node: needs for node, needs in zip(cluster.nodes, each(cluster.nodes, assess), strict=True) if needs
    }
    if changed := sorted({path for needs in needy.values() for path in needs["changed"]}):
        names = some(changed, _MOST_LEFT_OUT)
        yield Note(f"{origin.name}: new or changed since these weights were last synced: {names}.")
    for node, needs in needy.items():
        for folder in copies_on(node):
            if folder in needs["unused"] and not is_drafter:
                yield Note(f"{node}: {folder}, in sparkfleet_model_copies, has no file of {origin.name}.")
        prepare = node.action(staging.prepare, origin.files, needs["damaged"])
        downloaded = _downloaded(cluster, needy) if origin.is_download and node is origin.entry else {}
        size = sum(downloaded.values())
        cost = Cost(download_bytes=size, copy_bytes=needs["fetch_bytes"] - size + needs["copy_bytes"])
        yield Change([node], _summary(needs, downloaded), prepare, disk_bytes=needs["disk_bytes"], cost=cost)
    if needy or not origin.identify():
        total = amount(sum(size_of(origin.files, path) for path in origin.files))
        kind = "drafter" if is_drafter else "model"
        summary = f"verify and complete the {kind} {origin.short_name}, {total} from {origin.name}"
        nodes = list(needy) if needy and not alone else cluster.nodes
        yield Change(nodes, summary, partial(_copy, run, cluster, origin))
    elif cluster.settings.deep_verify:
        yield Note(f"Every file of {origin.identify()} has its hash on {', '.join(map(str, cluster.nodes))}.")


def _downloaded(cluster: Cluster, needy: dict[Node, staging.Needs]) -> dict[str, int]:
    """The bytes that rank 0 lacks of the files that no node has."""
    if len(needy) < len(cluster.nodes):
        return {}
    absent = needy[cluster.nodes[0]]["absent"]
    return {
        key: size for key, size in absent.items() if all(key in needs["absent"] for needs in needy.values())
    }


def _copy(run: Run, cluster: Cluster, origin: Origin) -> None:
    start = time.monotonic()
    origin.resolve()
    Spread(origin, cluster.nodes, find_routes(cluster.nodes, run.find(Network, cluster))).run()
    took = duration(time.monotonic() - start)
    run.say(f"    {origin.short_name} is complete as artifact {origin.identify()}, after {took}.")


def _summary(needs: staging.Needs, downloaded: dict[str, int]) -> str:
    parts = []
    if needs["drifted"]:
        parts.append(f"repair {some(sorted(needs['drifted']), most=3)}")
    if downloaded:
        parts.append(f"download {count_files(len(downloaded))} ({amount(sum(downloaded.values()))})")
    if copied := [size for key, size in needs["absent"].items() if key not in downloaded]:
        parts.append(f"copy {count_files(len(copied))} ({amount(sum(copied))})")
    if needs["reuse_files"]:
        parts.append(f"verify and reuse {count_files(needs['reuse_files'])} ({amount(needs['reuse_bytes'])})")
    return "; ".join(parts)
