"""Stages each cluster's release beside whatever is serving."""

import time
from collections.abc import Iterator
from functools import partial

from sparkfleet.builds import extension, repair
from sparkfleet.builds.build import Build
from sparkfleet.builds.recipe import Recipe
from sparkfleet.builds.supply import Supply
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.cluster.patched import Patched
from sparkfleet.cluster.values import StagedRelease
from sparkfleet.packages.archives import origin_of
from sparkfleet.release.plan import Change, Cost, Item, Note, Run, role
from sparkfleet.release.served import Served
from sparkfleet.remote.node import Node
from sparkfleet.sources import news, versions
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.builds import releases
from sparkfleet_runtime.node.gauge import duration

# These are all that is left of what names a release, and its record has none of them.
_OTHER_SETTINGS = (
    "no version or patch differs from what serves, but the way to build does: "
    "the stack's platform or [cuda], or a source's env, subdirectory, build or based_on"
)


@role("Release")
def release(run: Run) -> Iterator[Item]:
    # Clusters that want the same release build it together, and all draw on one another's compiled results.
    alike: dict[str, tuple[Recipe, list[Cluster]]] = {}
    for cluster in run.clusters:
        patched = _patched(run, cluster)
        recipe = Recipe(cluster.stack, patched.edits, patched.patches, origin=origin_of(cluster.settings))
        alike.setdefault(recipe.id, (recipe, []))[1].append(cluster)
    supply = Supply()
    builds = [Build(r, [n for c in clusters for n in c.nodes], supply) for r, clusters in alike.values()]
    for build, (recipe, clusters) in zip(builds, alike.values(), strict=True):
        serving = {}
        for cluster in clusters:
            if current := Observed(cluster).state["current"]:
                serving[cluster.name] = current["release"]
                yield Served(cluster, current)
        yield from _repairs(run, build)
        problems = list(build.problems())
        yield from problems
        # Where another release serves, the lines below name the versions that move.
        is_compared = all(serving.get(cluster.name) not in (None, recipe.id) for cluster in clusters)
        yield from _building(run, build, with_versions=not is_compared, is_refused=bool(problems))
        yield from _kept_warnings(build)
        for cluster in clusters:
            yield from _news(cluster, serving.get(cluster.name), build, _patched(run, cluster))
            repaired = any(_is_repaired(build, node) for node in cluster.nodes)
            yield StagedRelease(cluster, recipe.id, repaired=repaired)


def _patched(run: Run, cluster: Cluster) -> Patched:
    found = run.find(Patched, cluster)
    if not found and cluster.stack.patches:
        raise InputError(f"{cluster.stack.path} has patches. List patches.series before sources.release.")
    return found or Patched(cluster, (), {})


def _building(run: Run, build: Build, with_versions: bool, is_refused: bool) -> Iterator[Item]:
    if not build.lacking:
        return
    for node in build.lacking:
        delivery = build.delivery(node)
        if delivery and delivery.files:
            size = delivery.bytes_left
            yield Change(
                [node], delivery.summary(), delivery.send, disk_bytes=size, cost=Cost(copy_bytes=size)
            )
        for download in build.downloads(node):
            # The build does it.
            yield Change([node], download.summary(), lambda: None, cost=Cost(download_bytes=download.size))
    summary = ": ".join(filter(None, [f"build release {build.recipe.id}", build.summary(with_versions)]))
    # What a refused build would send may not be at hand.
    cost = Cost(build=True) if is_refused else build.cost()
    yield Change(
        build.lacking, summary, partial(_build, run, build), disk_bytes=build.disk_bytes(), cost=cost
    )


def _news(cluster: Cluster, serving: str | None, build: Build, patched: Patched) -> Iterator[Item]:
    building = [node for node in cluster.nodes if node in build.lacking]
    if not building and serving in (None, build.recipe.id):
        return
    for line in _compared(cluster, serving, build.recipe, patched):
        if line.is_news and building:
            # The build does it. On a line of its own, it prints once for all releases that have it.
            yield Change(building, line.text, lambda: None, diff=line.diff)
        elif line.is_news:
            # It is staged, so nothing is left to do here, but a switch would bring it.
            yield Note(f"Staged in release {build.recipe.id}: {line.text}", line.diff)
        else:
            yield Note(line.text, routine=line.is_routine)


def _compared(cluster: Cluster, serving: str | None, wanted: Recipe, patched: Patched) -> list[news.Line]:
    if serving is None:
        return news.in_full(patched)
    if serving == wanted.id:
        return news.unchanged(patched, serving)
    for node in cluster.nodes:
        if record := node.call(releases.record_of, serving):
            moved = versions.moves(record, node.call(releases.ingredients_of, serving), wanted)
            lines = [*(news.Line(text, is_news=True) for text in moved), *news.since(record, patched)]
            if not any(line.is_news for line in lines):
                lines.append(news.Line(_OTHER_SETTINGS, is_news=True))
            return lines
    unknown = news.Line(
        f"No node has the record of release {serving}, so every patch is shown in full", is_routine=False
    )
    return [unknown, *news.in_full(patched)]


def _build(run: Run, build: Build) -> None:
    start = time.monotonic()
    build.run()
    run.say(f"    Release {build.recipe.id} is built, after {duration(time.monotonic() - start)}.")
    if build.extension_failure:
        run.warn(f"{extension.LEFT_OUT}\n{build.extension_failure}")
    for node, warning in build.warnings.items():
        run.warn(f"{node.name}: {warning}")


def _repairs(run: Run, build: Build) -> Iterator[Item]:
    """Adds the nodes that no peer can help to those that build."""
    id = build.recipe.id
    for node, survey in build.surveys.items():
        if survey["state"]["stale"] and not run.dry:
            # This changes no release, and spares later runs from reading the files again.
            node.call(releases.restamp, id)
        if not (drift := survey["state"]["drift"]):
            continue
        if change := repair.from_peers(node, id, drift, list(build.surveys)):
            yield change
        elif node not in build.lacking:
            build.lacking.append(node)
            yield Note(f"No node has a good copy of {repair.named(drift)}, so release {id} is built again")


def _is_repaired(build: Build, node: Node) -> bool:
    survey = build.surveys[node]
    # A rank that runs has no use for the extension, and a change of its backend restarts it anyway.
    is_rebuilt = node in build.lacking and node not in build.gaining_extension
    return bool(survey["state"]["drift"]) or (survey["occupied"] and is_rebuilt)


def _kept_warnings(build: Build) -> Iterator[Note]:
    if build.lacks_extension:
        yield Note(f"In release {build.recipe.id}, {extension.LEFT_OUT}")
    for node, survey in build.surveys.items():
        for warning in survey["state"]["warnings"]:
            yield Note(f"{node.name}: when release {build.recipe.id} was built: {warning.splitlines()[0]}")
