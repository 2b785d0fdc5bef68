"""Looks at the model and the drafter that the inventory names, before the early checks are planned."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from sparkfleet.artifacts import refusals
from sparkfleet.artifacts.origin import Origin, open_origin
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import KnownDrafter, KnownModel, Value
from sparkfleet.models import Model, assumed, describe
from sparkfleet.release.plan import Item, Note, Problem, Run, role
from sparkfleet_runtime.errors import InputError, SparkfleetError


@dataclass(frozen=True)
class Choice(Value):
    """Its problems stop only a deploy that syncs: hosts can be prepared before the model is at hand."""

    model: Origin | None
    drafter: Origin | None
    problems: list[Problem]


@role("Model")
def model(run: Run) -> Iterator[Item]:
    for cluster in run.clusters:
        choice = choose(cluster)
        yield choice
        yield from announce(run, choice)
        if cluster.nodes and not choice.model:
            name = assumed(cluster.stack.device).served_name
            yield Note(f"sparkfleet_model names no usable model, so the hosts are checked for {name}.")


def choose(cluster: Cluster) -> Choice:
    origin = drafter = None
    problems: list[Problem] = []
    if not cluster.nodes:
        return Choice(cluster, origin, drafter, problems)
    try:
        origin = _open_model(cluster)
        problems += refusals.of_model(cluster, origin, _describe(origin, cluster, refused=False))
    except SparkfleetError as error:
        problems.append(Problem(None, None, str(error)))
    try:
        drafter = _open_drafter(cluster)
    except SparkfleetError as error:
        problems.append(
            Problem(None, None, f"sparkfleet_drafter: {str(error).removeprefix('sparkfleet_drafter ')}")
        )
    return Choice(cluster, origin, drafter, problems)


def announce(run: Run, choice: Choice) -> Iterator[Value]:
    """Yields what later roles need to know of the chosen model."""
    if choice.model:
        refused = not all(map(run.skips, choice.problems))
        yield KnownModel(choice.cluster, partial(_describe, choice.model, choice.cluster, refused))
    if choice.drafter:
        summary = choice.drafter.summary
        yield KnownDrafter(
            choice.cluster, choice.drafter.identify, summary["config"], summary["weight_bytes"] // 4
        )


def _open_model(cluster: Cluster) -> Origin:
    settings = cluster.settings
    if not settings.model:
        raise InputError(
            f"cluster {cluster.name} has no model. Set sparkfleet_model to a folder, HOST:/path or hf://ORG/NAME."
        )
    return open_origin(cluster, "sparkfleet_model", settings.model, settings.model_revision)


def _open_drafter(cluster: Cluster) -> Origin | None:
    settings = cluster.settings
    if not settings.drafter_source:
        return None
    drafter = open_origin(cluster, "sparkfleet_drafter", settings.drafter_source, settings.drafter_revision)
    if reasons := refusals.of_drafter(cluster, drafter):
        raise InputError(f"{drafter.name} cannot draft: {' '.join(reasons)}")
    drafter.hash()  # The checks are stamped with its id, and it is small.
    return drafter


def _describe(origin: Origin, cluster: Cluster, refused: bool) -> Model:
    described = describe(origin.summary, origin.short_name, cluster.stack.device)
    # The small model would fail for the same reason, and blame the release.
    return replace(described, small=None) if refused else described
