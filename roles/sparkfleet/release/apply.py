"""Runs roles from a pyinfra deploy."""

from collections.abc import Generator, Sequence
from functools import cache

import click
from gevent.lock import Semaphore
from pyinfra.api.command import FunctionCommand
from pyinfra.api.host import Host
from pyinfra.api.operation import operation
from pyinfra.api.state import State
from pyinfra.context import ctx_host, ctx_state

from sparkfleet import console
from sparkfleet.release import command_line, hosts, steps
from sparkfleet.release.plan import Problem, Role, Run
from sparkfleet.site import secrets
from sparkfleet.site.ansible import GROUP
from sparkfleet.site.purpose import Purpose
from sparkfleet_runtime.errors import SparkfleetError

_planning = Semaphore()
_fleet = cache(hosts.Fleet)
_planned_files: set[str] = set()


def apply(*roles: Role, read_only: bool = False) -> None:
    """Plans the roles for the whole fleet, prints the plan, and adds one operation for each role.

    `read_only` takes no lock, prints no plan and changes nothing: it is for roles that report.
    """
    # pyinfra runs a deploy once for each host. The first to get here plans for all.
    with _planning:
        deploy = _deploy(ctx_state.get(), roles, read_only)
    if deploy.error:
        command_line.refuse(deploy.error)
    if deploy.exit_status is not None:
        command_line.leave(deploy.exit_status)
    for number, step in enumerate(deploy.steps):
        _step(deploy=deploy, number=number, name=step.title)


class _Deploy:
    def __init__(self, state: State, roles: Sequence[Role], read_only: bool) -> None:
        self.steps: list[steps.Step] = []
        self.error: str | None = None
        self.exit_status: int | None = None
        self._done = 0
        self._is_locked = False
        self._executing = Semaphore()
        command_line.take_over()
        try:
            _refuse_another_file(state, read_only)
            self._plan(_fleet(state), roles, read_only)
        except (SparkfleetError, OSError) as error:
            self.error = secrets.masked(str(error))

    def execute(self, number: int) -> bool:
        """Steps run for all nodes and in order, whatever --serial or --no-wait would make of them."""
        with self._executing:
            while self._done <= number and not self.error:
                try:
                    self._require_lock()
                    self.steps[self._done].execute()
                    self._done += 1
                except (SparkfleetError, OSError) as error:
                    self.error = f"{self.steps[self._done].title} failed"
                    console.conclude(f"{click.style(self.error + ':', fg='red', bold=True)}\n{error}")
                except Exception:
                    self.error = "a bug in sparkfleet"
                    raise
        if self.error:
            command_line.end_unless_waiting()
        return not self.error

    def _require_lock(self) -> None:
        if not self._is_locked:
            raise SparkfleetError(
                "This run was planned as a dry one, and so without the lock. Nothing was changed. "
                "Deploy again, with -y and without --dry."
            )

    def _plan(self, fleet: hosts.Fleet, roles: Sequence[Role], read_only: bool) -> None:
        clusters = fleet.clusters(_purpose(roles, read_only))
        run = Run(clusters, dry=read_only or command_line.is_dry())
        lost = [reason for cluster in clusters for reason in cluster.unreachable.values()]
        # A role that can do without some hosts would report success although it had reached none.
        needs_more = any(role.needs_all for role in roles) or not run.nodes
        if lost and needs_more and not read_only:
            raise SparkfleetError("\n".join(["Nothing was changed, since not every host answers.", *lost]))
        if not clusters:
            raise SparkfleetError(f"No host of the group {GROUP} is selected. Check --limit.")
        if not run.dry:
            hosts.lock(clusters)
            self._is_locked = True
        if not all(cluster.is_whole for cluster in clusters):
            roles = [role for role in roles if not role.needs_settings]
        planned = steps.plan(run, roles, lenient=read_only)
        if read_only:
            self.exit_status = run.exit_status
            return
        self.steps = planned
        console.quote("\n".join(["", *steps.describe(planned), ""]))
        _refuse_problems(run)
        if not any(step.changes for step in planned):
            console.say("No changes.\n")


def _purpose(roles: Sequence[Role], read_only: bool) -> Purpose:
    if read_only:
        return Purpose.REPORT
    if any(role.needs_settings for role in roles):
        return Purpose.DEPLOY
    return Purpose.STOP


def _refuse_another_file(state: State, read_only: bool) -> None:
    """pyinfra loads all files before it executes the first, and a report ends the run once it is loaded."""
    files = command_line.deploy_files()
    if len(files) < 2:
        return
    _planned_files.add(str(state.current_deploy_filename))
    if read_only or len(_planned_files) > 1:
        console.retract()
        raise SparkfleetError(
            "Nothing was changed: each deploy would be planned before the one ahead of it has run. "
            f"Give pyinfra one at a time: {', then '.join(files)}."
        )


def _refuse_problems(run: Run) -> None:
    problems = [item for item in run.items if isinstance(item, Problem)]
    for line in steps.problem_lines(filter(run.skips, problems)):
        console.warn(f"skipped: {line}")
    if standing := [problem for problem in problems if not run.skips(problem)]:
        lines = ["Nothing was changed, because:", *steps.problem_lines(standing)]
        if any(problem.check for problem in standing):
            lines.append("If a check is wrong about your hosts, add its name to sparkfleet_skip_checks.")
        raise SparkfleetError("\n  ".join(lines))


_deploy = cache(_Deploy)


@operation()
def _step(deploy: _Deploy, number: int) -> Generator[FunctionCommand, None, None]:
    def execute(state: State, host: Host) -> bool:
        return deploy.execute(number)

    name = ctx_host.get().name
    if any(node.name == name for change in deploy.steps[number].changes for node in change.nodes):
        yield FunctionCommand(execute, (), {})
