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

from sparkfleet.release import command_line, console, hosts, steps
from sparkfleet.release.plan import Cluster, Problem, Role, Run
from sparkfleet_runtime.errors import SparkfleetError

_planning = Semaphore()
_connect = cache(hosts.connect)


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
        self._executing = Semaphore()
        command_line.take_over()
        try:
            self._plan(_connect(state), roles, read_only)
        except (SparkfleetError, OSError) as error:
            self.error = console.masked(str(error))

    def execute(self, number: int) -> bool:
        """Steps run for all nodes and in order, whatever --serial or --no-wait would make of them."""
        with self._executing:
            while self._done <= number and not self.error:
                try:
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

    def _plan(self, clusters: list[Cluster], roles: Sequence[Role], read_only: bool) -> None:
        run = Run(clusters, dry=read_only or command_line.is_dry())
        lost = [reason for cluster in clusters for reason in cluster.unreachable.values()]
        if lost and not read_only and any(role.needs_all for role in roles):
            raise SparkfleetError("\n".join(["Nothing was changed, since not every host answers.", *lost]))
        if not clusters:
            raise SparkfleetError(f"No host of the group {hosts.GROUP} is selected. Check --limit.")
        if not run.dry:
            hosts.lock(clusters)
        planned = steps.plan(run, roles, lenient=read_only)
        if read_only:
            self.exit_status = run.exit_status
            return
        self.steps = planned
        console.say("\n".join(["", *steps.describe(planned), ""]))
        _refuse_problems(run)
        if not any(step.changes for step in planned):
            console.say("No changes.\n")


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
