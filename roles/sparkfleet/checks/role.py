from collections.abc import Iterator
from functools import partial

from sparkfleet.checks import glm_faults, own_flags, wording
from sparkfleet.checks.runner import Runner
from sparkfleet.checks.trial import Trial
from sparkfleet.cluster.put_off import PutOff
from sparkfleet.cluster.speedups import Verdict
from sparkfleet.cluster.values import Cell
from sparkfleet.release.plan import Change, Item, Note, Run, role
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node.builds.stamps import BACKEND, CHECKS, ENGINE


@role("Checks")
def release(run: Run) -> Iterator[Item]:
    clusters = [cluster for cluster in run.clusters if cluster.nodes]
    for trial in each(clusters, partial(Trial, run)):
        yield from own_flags.against_model(trial.cluster, trial.model)
        yield from glm_faults.foreseen(run, trial.cluster)
        runner = Runner(trial)
        for check in CHECKS:
            yield from _plan(trial, runner, check)
        put_off = [check for check in CHECKS if trial.obstacles(check, trial.foreseen(check))]
        yield PutOff(trial.cluster, put_off, runner.still_due, runner.perform_held)
        if trial.model.exl3:
            yield from (_cell(trial, node) for node in trial.cluster.nodes)


def _plan(trial: Trial, runner: Runner, check: str) -> Iterator[Item]:
    nodes = trial.foreseen(check)
    obstacles = trial.obstacles(check, nodes)
    if obstacles:
        yield from map(Note, wording.postponements(check, obstacles))
    elif nodes:
        summary = f"check that {wording.claim(trial, check)} [check: {check}]"
        yield Change(nodes, summary, partial(runner.perform, check))
    else:
        passed = {node: trial.surveys[node]["passed"][check] for node in trial.nodes_for(check)}
        # What a stamp says was printed when it was made.
        yield from (Note(line, routine=True) for line in wording.results(check, passed))
    if check == ENGINE:
        if not trial.model.small:
            yield Note(
                f"The check {ENGINE} is left out: there is no small model that stands for this one.",
                routine=not any(trial.foreseen(other) for other in CHECKS),
            )
        yield Verdict(trial.cluster, trial.failures(), bool(nodes and not obstacles), runner.settle)


def _cell(trial: Trial, node: Node) -> Cell:
    found = trial.surveys[node]
    stamp, backend, running = found["passed"].get(BACKEND), found["backend"], found["running"]
    detail = stamp["text"] if stamp else "the check backend has not run"
    if running and running != backend and stamp:
        detail = f"{backend} from the next start, since {detail}"
    return Cell(trial.cluster, node, "experts", running or backend, detail=detail)
