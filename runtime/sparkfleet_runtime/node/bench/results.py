"""The results that a node keeps. Every node has them, so that they outlive a change of rank 0."""

from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import records
from sparkfleet_runtime.node.bench.figures import Round
from sparkfleet_runtime.node.bench.rounds import Workload
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.state import Label, Launch, Selection

FORMAT = 1
KEPT = 50


class Result(TypedDict):
    at: float  # by the controller's wall clock
    launch: Launch  # with digests in place of variables that may be secret
    selection: Selection
    label: Label
    workload: Workload
    rounds: list[Round]


def path(layout: Layout) -> Path:
    return layout.root / "bench.json"


def read(layout: Layout) -> list[Result]:
    """A damaged file counts as empty. The other nodes have its results."""
    record = records.read_or_none(path(layout), FORMAT) or {}
    found = record.get("results")
    if not isinstance(found, list):
        return []
    return [result for result in found if _is_whole(result)]


def write(layout: Layout, results: list[Result]) -> None:
    records.write(path(layout), {"format": FORMAT, "results": results}, mode=0o600)


def latest(results: list[Result]) -> list[Result]:
    """The last result of each workload on each launch, in the order in which they are given.

    So no number of runs on one launch pushes out what they are compared with.
    """
    kept: list[Result] = []
    for result in reversed(results):
        if not any(_is_same_run(result, other) for other in kept):
            kept.append(result)
    return kept[:KEPT][::-1]


def _is_same_run(one: Result, other: Result) -> bool:
    return one["launch"] == other["launch"] and one["workload"] == other["workload"]


def _is_whole(result: object) -> bool:
    return isinstance(result, dict) and result.keys() >= Result.__required_keys__
