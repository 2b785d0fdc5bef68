from collections.abc import Iterator, Mapping
from functools import partial

from sparkfleet.checks import own_flags
from sparkfleet.checks.trial import Trial
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.put_off import Hold, PutOff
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
    ALL_REDUCE: "the ranks can sum a tensor, and how fast",
    ENGINE: "vLLM generates from a small model with dummy weights",
}


@role("Checks")
def release(run: Run) -> Iterator[Item]:
    clusters = [cluster for cluster in run.clusters if cluster.nodes]
    for trial in each(clusters, partial(Trial, run)):
        yield from own_flags.against_model(trial.cluster, trial.model)
        for check in CHECKS:
            yield from _plan(trial, check)
        yield _put_off(trial)
        if trial.model.exl3:
            yield from (_cell(trial, node) for node in trial.cluster.nodes)


def _plan(trial: Trial, check: str) -> Iterator[Item]:
    nodes = _foreseen(trial, check)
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


def _foreseen(trial: Trial, check: str) -> list[Node]:
    # The engine is tried with the backend that the first check chooses.
    if check == ENGINE and trial.due(BACKEND):
        return trial.nodes_for(check)
    return trial.due(check)


def _put_off(trial: Trial) -> PutOff:
    run, cluster = trial.run, trial.cluster
    planned = [check for check in CHECKS if trial.obstacles(check, _foreseen(trial, check))]
    return PutOff(cluster, planned, partial(_still_due, run, cluster), partial(_perform_held, run, cluster))


def _still_due(run: Run, cluster: Cluster) -> list[str]:
    trial = Trial(run, cluster)
    return [check for check in CHECKS if _foreseen(trial, check)]


def _perform_held(run: Run, cluster: Cluster, hold: Hold) -> None:
    for check in CHECKS:
        trial = Trial(run, cluster, hold)
        if nodes := trial.due(check):
            run.say(f"    Checking that {_claim(trial, check)}")
            for line in _results(check, trial.perform(check, nodes)):
                run.say(f"    {line}")


def _summary(trial: Trial, check: str) -> str:
    return f"check that {_claim(trial, check)} [check: {check}]"


def _claim(trial: Trial, check: str) -> str:
    claim = _CLAIMS[check]
    if check == ENGINE and trial.wish.names:
        claim += f", with {' and '.join(trial.wish.names)}"
    return claim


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
        when = "It runs in the next switch, after the drain, and if it fails the switch is undone"
        yield f"The check {check} is put off: on {names(nodes)} {reason}. {when}."


def _cell(trial: Trial, node: Node) -> Cell:
    found = trial.surveys[node]
    stamp, backend, running = found["passed"].get(BACKEND), found["backend"], found["running"]
    detail = stamp["text"] if stamp else "the check backend has not run"
    if running and running != backend and stamp:
        detail = f"{backend} from the next start, since {detail}"
    return Cell(trial.cluster, node, "experts", running or backend, detail=detail)
