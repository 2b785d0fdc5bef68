"""What --json prints: pyinfra's own object, and under `sparkfleet` all that the printed plan holds."""

from collections.abc import Sequence
from dataclasses import asdict

from pyinfra.api.state import State

from sparkfleet.release import costs
from sparkfleet.release.deploy import Deploy
from sparkfleet.release.plan import Change, Note, Problem, Run
from sparkfleet.release.steps import Step
from sparkfleet.site import secrets

FORMAT = 1


def print_run(deploys: Sequence[Deploy], state: State, dry: bool) -> None:
    # Importing pyinfra's command patches Python for gevent, which a program that uses its API may not want.
    from pyinfra_cli.prints import build_plan_json, build_results_json, print_json

    planned = [_deploy(deploy) for deploy in deploys if not deploy.read_only]
    print_json(
        {
            "plan": build_plan_json(state),
            "results": None if dry else build_results_json(state),
            "sparkfleet": {"format": FORMAT, "deploys": planned},
        }
    )


def _deploy(deploy: Deploy) -> dict[str, object]:
    return {
        "file": deploy.file,
        "forecast": deploy.is_forecast,
        "error": deploy.error,
        "steps": [_step(step, deploy.run) for step in deploy.steps],
        "cost": asdict(costs.total(change for step in deploy.steps for change in step.changes)),
    }


def _step(step: Step, run: Run) -> dict[str, object]:
    problems = [item for item in step.items if isinstance(item, Problem)]
    return {
        "name": step.title,
        "notes": [_note(note) for note in step.notes],
        "changes": [_change(change) for change in step.changes],
        "problems": [_problem(problem, run) for problem in problems],
    }


def _note(note: Note) -> str:
    text = secrets.masked(note.text)
    return f"{text}\n{secrets.without_known(note.diff)}" if note.diff else text


def _change(change: Change) -> dict[str, object]:
    return {
        "hosts": [node.name for node in change.nodes],
        "summary": secrets.masked(change.summary),
        "diff": secrets.without_known(change.diff),
        "disk_bytes": change.disk_bytes,
        "cost": asdict(change.cost),
    }


def _problem(problem: Problem, run: Run) -> dict[str, object]:
    return {
        "host": problem.node.name if problem.node else None,
        "check": problem.check,
        "message": secrets.masked(problem.message),
        "skipped": run.skips(problem),
    }
