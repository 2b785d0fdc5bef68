"""Looks at the model and the drafter that the inventory names, before the early checks are planned."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from sparkfleet.artifacts import fitting, refusals
from sparkfleet.artifacts.opening import open_origin
from sparkfleet.artifacts.origin import Origin
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.launch import sizing_for, sizing_of
from sparkfleet.cluster.values import KnownDrafter, KnownModel, Value
from sparkfleet.models import Model, assumed, describe
from sparkfleet.release.plan import Item, Note, Problem, Run, role
from sparkfleet.release.served import Served
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node.state import Launch, Parallelism


@dataclass(frozen=True)
class Choice(Value):
    """Its problems stop only a deploy that syncs: hosts can be prepared before the model is at hand."""

    model: Origin | None
    drafter: Origin | None
    problems: list[Problem]


@role("Model")
def model(run: Run) -> Iterator[Item]:
    for cluster in run.clusters:
        choice = choose(run, cluster)
        yield choice
        yield from announce(run, choice)
        if cluster.nodes and not choice.model:
            name = assumed(cluster.stack.device).served_name
            yield Note(f"sparkfleet_model names no usable model, so the hosts are checked for {name}.")


def choose(run: Run, cluster: Cluster) -> Choice:
    origin = drafter = None
    problems: list[Problem] = []
    if not cluster.nodes:
        return Choice(cluster, origin, drafter, problems)
    described = assumed(cluster.stack.device)
    try:
        origin = _open_model(cluster)
        described = _describe(origin, cluster, refused=False)
        problems += refusals.of_model(cluster, origin, described)
    except SparkfleetError as error:
        problems.append(Problem(None, None, str(error)))
    try:
        drafter = _open_drafter(cluster, sizing_for(described, None, run, cluster).parallelism)
    except SparkfleetError as error:
        problems.append(
            Problem(None, None, f"sparkfleet_drafter: {str(error).removeprefix('sparkfleet_drafter ')}")
        )
    # preflight.capacity looks at memory too, but after the hashing, which takes long for so large a model.
    if origin:
        sizing = sizing_for(described, drafter.summary["weight_bytes"] if drafter else None, run, cluster)
        problems += fitting.refusals(cluster, sizing, origin.name)
    return Choice(cluster, origin, drafter, problems)


def announce(run: Run, choice: Choice) -> Iterator[Item]:
    """Yields what later roles need to know of the chosen model, and how it will lie on the hosts."""
    cluster = choice.cluster
    mistakes = list(fitting.mistakes(cluster))
    yield from mistakes
    refused = not all(map(run.skips, choice.problems))
    if choice.model:
        yield KnownModel(cluster, partial(_describe, choice.model, cluster, refused))
    if choice.drafter:
        summary = choice.drafter.summary
        yield KnownDrafter(cluster, choice.drafter.identify, summary["config"], summary["weight_bytes"])
    if choice.model and not (mistakes or refused):
        yield from fitting.notes(cluster, sizing_of(run, cluster), _served(run, cluster, choice.model))


def _served(run: Run, cluster: Cluster, origin: Origin) -> Launch | None:
    """The cluster's launch, if it is one of this model."""
    served = run.find(Served, cluster)
    return served.launch if served and served.launch["artifact"] == origin.identify() else None


def _open_model(cluster: Cluster) -> Origin:
    settings = cluster.settings
    if not settings.model:
        raise InputError(
            f"cluster {cluster.name} has no model. Set sparkfleet_model to a folder, HOST:/path or hf://ORG/NAME."
        )
    return open_origin(
        cluster, "sparkfleet_model", settings.model, settings.model_revision, settings.model_update
    )


def _open_drafter(cluster: Cluster, chosen: Parallelism) -> Origin | None:
    settings = cluster.settings
    if not settings.drafter_source:
        return None
    drafter = open_origin(
        cluster,
        "sparkfleet_drafter",
        settings.drafter_source,
        settings.drafter_revision,
        settings.drafter_update,
    )
    if reasons := refusals.of_drafter(cluster, drafter, chosen):
        raise InputError(f"{drafter.name} cannot draft: {' '.join(reasons)}")
    drafter.hash()  # The checks are stamped with its id, and it is small.
    return drafter


def _describe(origin: Origin, cluster: Cluster, refused: bool) -> Model:
    return replace(describe(origin.summary, origin.short_name, cluster.stack.device), refused=refused)
