from collections.abc import Iterator, Mapping
from functools import partial

from sparkfleet.checks.trial import Trial, grouped
from sparkfleet.release.agent import Node, each
from sparkfleet.release.plan import Change, Cluster, Item, Note, Run, role
from sparkfleet.release.steps import names
from sparkfleet.release.values import Cell
from sparkfleet_runtime.node.checks.stamps import ALL_REDUCE, BACKEND, CHECKS, ENGINE, Outcome

_CLAIMS = {
    BACKEND: "the expert kernels agree with the reference",
    ALL_REDUCE: "the four ranks can sum a tensor, and how fast",
    ENGINE: "vLLM generates from a small GLM with dummy weights",
}


@role("Checks")
def release(run: Run) -> Iterator[Item]:
    clusters = [cluster for cluster in run.clusters if cluster.nodes]
    for trial in each(clusters, partial(Trial, run)):
        yield from _plan(trial)
        yield from (_cell(trial, node) for node in trial.cluster.nodes)


def _plan(trial: Trial) -> Iterator[Item]:
    choosing = False
    for check in CHECKS:
        # The engine is tried with the backend that the first check chooses.
        nodes = trial.takers(check) if check == ENGINE and choosing else trial.due(check)
        if obstacles := trial.obstacles(check, nodes):
            yield from map(Note, _postponements(check, obstacles))
        elif nodes:
            choosing |= check == BACKEND
            summary = f"check that {_CLAIMS[check]} [check: {check}]"
            yield Change(nodes, summary, partial(_perform, trial.run, trial.cluster, check))
        else:
            passed = {node: trial.surveys[node]["passed"][check] for node in trial.takers(check)}
            yield from map(Note, _results(check, passed))


def _perform(run: Run, cluster: Cluster, check: str) -> None:
    trial = Trial(run, cluster)  # looks again: building may have taken hours
    nodes = trial.due(check)
    obstacles = trial.obstacles(check, nodes)
    if nodes and not obstacles:
        outcomes = trial.perform(check, nodes)
        obstacles = {node: found["text"] for node, found in outcomes.items() if found["state"] == "postponed"}
        for line in () if obstacles else _results(check, outcomes):
            run.say(f"    {line}")
    for line in _postponements(check, obstacles):
        run.warn(line)


def _results(check: str, outcomes: Mapping[Node, Outcome]) -> Iterator[str]:
    texts = {
        node: f"the experts run on {found['backend']}: {found['text']}" if check == BACKEND else found["text"]
        for node, found in outcomes.items()
    }
    return (f"{check} passed on {names(nodes)}: {text}" for text, nodes in grouped(texts).items())


def _postponements(check: str, obstacles: Mapping[Node, str]) -> Iterator[str]:
    for reason, nodes in grouped(obstacles).items():
        yield f"The check {check} is put off: on {names(nodes)} {reason}. To run it now, stop serving first."


def _cell(trial: Trial, node: Node) -> Cell:
    found = trial.surveys[node]
    stamp, backend, running = found["passed"].get(BACKEND), found["backend"], found["running"]
    detail = stamp["text"] if stamp else "the check backend has not run"
    if running and running != backend and stamp:
        detail = f"{backend} from the next start, since {detail}"
    return Cell(trial.cluster, node, "experts", running or backend, detail=detail)
