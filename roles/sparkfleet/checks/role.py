from collections.abc import Iterator, Mapping
from functools import partial

from sparkfleet.checks import own_flags
from sparkfleet.checks.trial import Trial
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.speedups import Failures, Verdict
from sparkfleet.cluster.values import Cell
from sparkfleet.release.plan import Change, Item, Note, Run, role
from sparkfleet.release.steps import names
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node.builds.stamps import ALL_REDUCE, BACKEND, CHECKS, ENGINE, FLAGS, Outcome
from sparkfleet_runtime.wording import grouped

_CLAIMS = {
    FLAGS: "this release's vLLM takes every flag of the launch",
    BACKEND: "the expert kernels agree with the reference",
    ALL_REDUCE: "the four ranks can sum a tensor, and how fast",
    ENGINE: "vLLM generates from a small model with dummy weights",
}


@role("Checks")
def release(run: Run) -> Iterator[Item]:
    clusters = [cluster for cluster in run.clusters if cluster.nodes]
    for trial in each(clusters, partial(Trial, run)):
        yield from own_flags.against_model(trial.cluster, trial.model)
        for check in CHECKS:
            yield from _plan(trial, check)
        if trial.model.exl3:
            yield from (_cell(trial, node) for node in trial.cluster.nodes)


def _plan(trial: Trial, check: str) -> Iterator[Item]:
    nodes = trial.due(check)
    # The engine is tried with the backend that the first check chooses.
    if check == ENGINE and _will_run(trial, BACKEND):
        nodes = trial.nodes_for(check)
    obstacles = trial.obstacles(check, nodes)
    if obstacles:
        yield from map(Note, _postponements(check, obstacles))
    elif nodes:
        yield Change(nodes, _summary(trial, check), partial(_perform, trial.run, trial.cluster, check))
    else:
        passed = {node: trial.surveys[node]["passed"][check] for node in trial.nodes_for(check)}
        yield from map(Note, _results(check, passed))
    if check == ENGINE:
        if not trial.model.small:
            yield Note(f"The check {ENGINE} is left out: there is no small model that stands for this one.")
        yield Verdict(trial.cluster, trial.failures(), bool(nodes and not obstacles), partial(_settle, trial))


def _will_run(trial: Trial, check: str) -> bool:
    nodes = trial.due(check)
    return bool(nodes) and not trial.obstacles(check, nodes)


def _summary(trial: Trial, check: str) -> str:
    claim = _CLAIMS[check]
    if check == ENGINE and trial.wish.names:
        claim += f", with {' and '.join(trial.wish.names)}"
    return f"check that {claim} [check: {check}]"


def _settle(planned: Trial) -> Failures:
    trial = Trial(planned.run, planned.cluster)
    # A download may show that the model is not quite what its index suggested.
    if (trial.launch, trial.subject) != (planned.launch, planned.subject):
        _perform(trial.run, trial.cluster, FLAGS)
        _perform(trial.run, trial.cluster, ENGINE)
        trial = Trial(trial.run, trial.cluster)
    return trial.failures()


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
    texts = {node: _result(check, found) for node, found in outcomes.items()}
    return (f"{check} passed on {names(nodes)}: {text}" for text, nodes in grouped(texts.items()).items())


def _result(check: str, outcome: Outcome) -> str:
    if check == BACKEND:
        return f"the experts run on {outcome['backend']}: {outcome['text']}"
    if left_out := outcome.get("left_out"):
        return f"without {' and '.join(left_out)}, {outcome['text']}"
    return outcome["text"]


def _postponements(check: str, obstacles: Mapping[Node, str]) -> Iterator[str]:
    for reason, nodes in grouped(obstacles.items()).items():
        yield f"The check {check} is put off: on {names(nodes)} {reason}. To run it now, stop serving first."


def _cell(trial: Trial, node: Node) -> Cell:
    found = trial.surveys[node]
    stamp, backend, running = found["passed"].get(BACKEND), found["backend"], found["running"]
    detail = stamp["text"] if stamp else "the check backend has not run"
    if running and running != backend and stamp:
        detail = f"{backend} from the next start, since {detail}"
    return Cell(trial.cluster, node, "experts", running or backend, detail=detail)
