from collections.abc import Iterator
from functools import partial

from sparkfleet.builds.recipe import Recipe
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Cell
from sparkfleet.fusions import wording
from sparkfleet.fusions.attempt import Attempt
from sparkfleet.fusions.recipe import inputs, recipe_for
from sparkfleet.release.plan import Change, Item, Note, Run, role
from sparkfleet.release.steps import names
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import fusions
from sparkfleet_runtime.node.fusions import FusionsStatus, Outcome

COLUMN = "fusions"


@role("Fusions")
def environment(run: Run) -> Iterator[Item]:
    """Goes last, so that serving never waits for it. It yields no `Problem` and no action of it raises."""
    found = dict(zip(run.nodes, each(run.nodes, _survey), strict=True))
    surveys = {node: survey for node, survey in found.items() if not isinstance(survey, str)}
    # Clusters that want the same environment compile Triton once.
    attempts: dict[str, Attempt] = {}
    cells: list[Cell] = []
    for cluster in run.clusters:
        wanting = [node for node in cluster.nodes if _wanted(node) and node in surveys]
        for node in cluster.nodes:
            if node not in surveys:
                cells.append(Cell(cluster, node, COLUMN, "failed", False, str(found[node])))
            elif node not in wanting:
                cells.append(Cell(cluster, node, COLUMN, "off"))
                if surveys[node]["on"]:
                    yield Change([node], "switch the fusions off", partial(_switch_off, run, node))
        try:
            cells += _place(cluster, {node: surveys[node] for node in wanting}, attempts)
        except (SparkfleetError, OSError) as error:
            cells += [Cell(cluster, node, COLUMN, "failed", False, str(error)) for node in wanting]
    for attempt in attempts.values():
        if attempt.nodes:
            yield Change(attempt.nodes, _summary(attempt.recipe), attempt.run)
    yield from cells
    for detail in dict.fromkeys(cell.detail for cell in cells if cell.detail):
        yield Note(f"{names(cell.node for cell in cells if cell.detail == detail)}: {detail}")


def _survey(node: Node) -> FusionsStatus | str:
    """Returns the node's survey, or why it has to be left alone, such as a record of a newer format."""
    try:
        return node.call(fusions.survey)
    except SparkfleetError as error:
        return str(error)


def _wanted(node: Node) -> bool:
    chosen = node.settings.fusions
    return node.facts["machine"] == "aarch64" if chosen is None else chosen


def _place(cluster: Cluster, surveys: dict[Node, FusionsStatus], attempts: dict[str, Attempt]) -> list[Cell]:
    """Enters the nodes that have work to do in an attempt, and returns every node's cell."""
    if not surveys:
        return []
    recipe, cells = recipe_for(cluster.settings), []
    if others := {node.facts["machine"] for node in surveys} - {recipe.stack.machine}:
        found = f"{recipe.stack.path} is for {recipe.stack.machine}, not {', '.join(others)}"
        raise InputError(f"{found}. Set sparkfleet_fusions_stack, or sparkfleet_fusions: false.")
    attempt = attempts.setdefault(recipe.id, Attempt(recipe))
    for node, survey in surveys.items():
        if not (outcome := _standing(node, survey, recipe)):
            attempt.nodes.append(node)
            cells.append(Cell(cluster, node, COLUMN, "pending"))
            continue
        if survey["current"] == recipe.id:
            attempt.done.append(node)
        detail = "" if fusions.is_gain(outcome) else wording.sentence(outcome)
        cells.append(
            Cell(cluster, node, COLUMN, wording.label(outcome), outcome["state"] == "verified", detail)
        )
    return cells


def _standing(node: Node, survey: FusionsStatus, recipe: Recipe) -> Outcome | None:
    """The last attempt's outcome, if another attempt has no reason to go differently."""
    outcome = survey["outcome"]
    if not outcome or node.settings.fusions_retry or outcome["inputs"] != inputs(recipe, node.settings):
        return None
    intact = survey["current"] == recipe.id and survey["on"] == fusions.is_gain(outcome)
    return outcome if intact or outcome["state"] == "failed" else None


def _summary(recipe: Recipe) -> str:
    sources = (
        f"{name} {source.version or source.pin[:12]}" + " (compiled once)" * source.needs_build
        for name, source in recipe.stack.sources.items()
    )
    return (
        f"build and verify environment {recipe.id}: {', '.join(sources)}, {len(recipe.pins)} locked packages"
    )


def _switch_off(run: Run, node: Node) -> None:
    try:
        node.call(fusions.switch_off)
    except SparkfleetError as error:
        run.warn(f"the fusions are still on: {error}")
