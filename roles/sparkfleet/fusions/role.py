from collections.abc import Callable, Iterator
from functools import partial

from sparkfleet.builds.recipe import Recipe
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Cell
from sparkfleet.fusions import wording
from sparkfleet.fusions.handover import Handover
from sparkfleet.fusions.recipe import inputs, recipe_for
from sparkfleet.packages.archives import origin_of
from sparkfleet.release.plan import Change, Cost, Item, Note, Run, role
from sparkfleet.release.steps import names
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import fusions
from sparkfleet_runtime.node.fusions import Outcome
from sparkfleet_runtime.node.fusions_build import unit
from sparkfleet_runtime.node.fusions_build.unit import BuildStatus, Survey
from sparkfleet_runtime.node.layout import Layout

COLUMN = "fusions"
_FREE = Cost()


@role("Fusions")
def environment(run: Run) -> Iterator[Item]:
    """Only starts the builds, which go on by themselves. It yields no `Problem`, and no action raises."""
    found = dict(zip(run.nodes, each(run.nodes, _survey), strict=True))
    surveys = {node: survey for node, survey in found.items() if not isinstance(survey, str)}
    # Clusters that want the same environment lend each other what they have compiled.
    handovers: dict[str, Handover] = {}
    items: list[Cell | Change] = []
    for cluster in run.clusters:
        wanting = [node for node in cluster.nodes if _wanted(node) and node in surveys]
        for node in cluster.nodes:
            if node not in surveys:
                items.append(Cell(cluster, node, COLUMN, "failed", False, str(found[node])))
            elif node not in wanting:
                items.append(Cell(cluster, node, COLUMN, "off"))
                items += _switch_off(run, node, surveys[node])
        try:
            items += _place(run, cluster, {node: surveys[node] for node in wanting}, handovers)
        except (SparkfleetError, OSError) as error:
            items += [Cell(cluster, node, COLUMN, "failed", False, str(error)) for node in wanting]
    yield from items
    for handover in handovers.values():
        if handover.nodes:
            # The nodes are surveyed for it only later, so its sizes are not known.
            is_offline = all(origin_of(node.settings).supplies for node in handover.nodes)
            cost = Cost(download_bytes=0 if is_offline else None, build=True)
            yield Change(handover.nodes, _summary(handover.recipe), handover.run, cost=cost)
    cells = [item for item in items if isinstance(item, Cell)]
    for detail in dict.fromkeys(cell.detail for cell in cells if cell.detail):
        yield Note(f"{names(cell.node for cell in cells if cell.detail == detail)}: {detail}")


def _survey(node: Node) -> Survey | str:
    """Returns the node's survey, or why it has to be left alone, such as a record of a newer format."""
    try:
        return node.call(unit.survey)
    except SparkfleetError as error:
        return str(error)


def _wanted(node: Node) -> bool:
    chosen = node.settings.fusions
    return node.facts["machine"] == "aarch64" if chosen is None else chosen


def _place(
    run: Run, cluster: Cluster, surveys: dict[Node, Survey], handovers: dict[str, Handover]
) -> Iterator[Cell | Change]:
    """Enters the nodes that need a new build in a handover, and yields every node's cell."""
    if not surveys:
        return
    recipe = recipe_for(cluster.settings)
    if others := {node.facts["machine"] for node in surveys} - {recipe.stack.machine}:
        found = f"{recipe.stack.path} is for {recipe.stack.machine}, not {', '.join(others)}"
        raise InputError(f"{found}. Set sparkfleet_fusions_stack, or sparkfleet_fusions: false.")
    handover = handovers.setdefault(recipe.id, Handover(recipe))
    for node, survey in surveys.items():
        cell = partial(Cell, cluster, node, COLUMN)
        if build := _under_way(node, survey, recipe):
            if build["running"]:
                yield cell(wording.build_label(build), True, wording.build_sentence(build))
            else:
                yield cell("pending")
                yield _change(run, node, "resume the fusions' build", unit.resume, Cost(build=True))
        elif outcome := _standing(node, survey, recipe):
            if survey["build"]:
                yield _change(run, node, "end the fusions' build, whose inputs are gone", unit.cancel)
            if survey["current"] == recipe.id:
                handover.lenders.append(node)
            detail = "" if fusions.is_gain(outcome) else wording.sentence(outcome)
            yield cell(wording.label(outcome), outcome["state"] == "verified", detail)
        else:
            handover.nodes.append(node)
            yield cell("pending")


def _switch_off(run: Run, node: Node, survey: Survey) -> Iterator[Change]:
    if survey["build"] or survey["has_objects"]:
        yield _change(run, node, "end the fusions' build", unit.cancel)
    # A build may yet switch them on before it is ended.
    if survey["on"] or survey["build"]:
        yield _change(run, node, "switch the fusions off", fusions.switch_off)


def _under_way(node: Node, survey: Survey, recipe: Recipe) -> BuildStatus | None:
    """The node's build, if it is the one that is wanted."""
    build = survey["build"]
    if not build or node.settings.fusions_retry or build["inputs"] != inputs(recipe, node.settings):
        return None
    return build


def _standing(node: Node, survey: Survey, recipe: Recipe) -> Outcome | None:
    """The last attempt's outcome, if another attempt has no reason to go differently."""
    outcome = survey["outcome"]
    if not outcome or node.settings.fusions_retry or outcome["inputs"] != inputs(recipe, node.settings):
        return None
    intact = survey["current"] == recipe.id and survey["on"] == fusions.is_gain(outcome)
    return outcome if intact or outcome["state"] == "failed" else None


def _summary(recipe: Recipe) -> str:
    parts = []
    for name, source in recipe.stack.sources.items():
        remark = " (compiled)" if source.needs_build else ""
        parts.append(f"{name} {source.version or source.pin[:12]}{remark}")
    parts.append(f"{len(recipe.pins)} locked packages")
    return f"build and verify the fusions in the background: {', '.join(parts)}"


def _change(run: Run, node: Node, summary: str, step: Callable[[Layout], None], cost: Cost = _FREE) -> Change:
    def action() -> None:
        try:
            node.call(step)
        except SparkfleetError as error:
            run.warn(f"could not {summary}: {error}")

    return Change([node], summary, action, cost=cost)
