"""One call of `apply`: planning its roles, showing the plan, and carrying it out."""

import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout

import click
from gevent.lock import Semaphore
from pyinfra.api.state import State

from sparkfleet import console
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release import brevity, command_line, costs, earlier, hosts, lab_version, steps
from sparkfleet.release.node_versions import NodeVersions
from sparkfleet.release.plan import Change, Conclusion, Problem, Role, Run
from sparkfleet.site import secrets
from sparkfleet.site.ansible import GROUP
from sparkfleet.site.purpose import Purpose
from sparkfleet_runtime.errors import SparkfleetError

_FORECAST = "This plan sees the hosts as they are now. It is made again after the operations before it."


class Deploy:
    """pyinfra prepares every operation before it executes the first.

    So a plan that follows other changes is only a forecast, and is made again when its turn comes.
    """

    def __init__(self, state: State, fleet: hosts.Fleet, roles: Sequence[Role], read_only: bool) -> None:
        self.file = state.current_deploy_filename
        self.read_only = read_only
        self.owns_output = any(role.owns_output for role in roles)
        self.steps = [steps.Step(role.title, []) for role in roles]
        self.run = Run([], dry=True)
        self.is_forecast = False
        self.error: str | None = None
        self._state = state
        self._fleet = fleet
        self._roles = roles
        self._versions = NodeVersions()
        self._is_locked = False
        self._failed_hosts = set(state.failed_hosts)
        self._has_begun = False
        self._done = 0
        self._executing = Semaphore()

    def prepare(self) -> None:
        """Sets `error` if the run must end before any operation."""
        try:
            if self.read_only:
                self._prepare_report()
            else:
                self._prepare_changes()
        except (SparkfleetError, OSError) as error:
            self.error = secrets.masked(str(error))

    def execute(self, number: int) -> None:
        """Runs the steps up to that one, for all nodes. Sets `error` if one fails."""
        with self._executing:
            while self._done <= number and not self.error:
                title = self.steps[self._done].title
                try:
                    self._execute_next()
                except (SparkfleetError, OSError) as error:
                    self._fail(title, str(error))
                except Exception:
                    self._fail(title, f"a bug in sparkfleet; please report it.\n{traceback.format_exc()}")

    def _prepare_report(self) -> None:
        with redirect_stdout(sys.stderr) if self.owns_output else nullcontext():
            clusters = self._reach()
        if earlier.any_operation(self._state) and not command_line.is_dry():
            # One operation stands for the whole report.
            self.steps = self.steps[-1:]
            self.is_forecast = True
            return
        self._plan(clusters)
        self._conclude()
        # It has reported, and leaves pyinfra nothing to execute.
        self.steps = []

    def _prepare_changes(self) -> None:
        # Mistakes in the inventory, and another deploy's lock, stop the run whatever comes before.
        clusters = self._reach()
        is_dry = command_line.is_dry()
        is_asking = self._state.check_for_changes and not is_dry
        if earlier.may_change(self._state) and not (is_dry or is_asking or self._lacks_a_host()):
            # Nobody would read a forecast before the plan itself is made.
            self.is_forecast = True
            return
        try:
            self._plan(clusters)
            # Other hosts have reached this call by now, and may have added operations of their own.
            self.is_forecast = earlier.may_change(self._state)
            self._show()
        except SparkfleetError as error:
            self.is_forecast = earlier.may_change(self._state)
            self._refuse_or_put_off(error, is_dry)
        if is_dry and not self.is_forecast:
            self._conclude()

    def _refuse_or_put_off(self, error: SparkfleetError, is_dry: bool) -> None:
        """An earlier operation may bring what is missing."""
        if self._lacks_a_host() or not self.is_forecast:
            raise error
        if is_dry:
            raise SparkfleetError(f"{error}\nA dry run cannot tell whether the operations before mend that.")
        console.warn(f"unless the operations before mend this, the run stops after them.\n{error}")

    def _lacks_a_host(self) -> bool:
        """Whether the roles need a host that pyinfra has given up, which no operation can bring back."""
        return self._fleet.has_failed_host() and any(role.needs_all for role in self._roles)

    def _execute_next(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._begin()
        if not self.read_only:
            self._require_lock()
            self._execute_step(self.steps[self._done])
        self._done += 1

    def _execute_step(self, step: steps.Step) -> None:
        # A run that is killed has changed the hosts too. A bare host has no root until a step makes it.
        self._versions.record()
        # With -v, pyinfra has announced it.
        if step.changes and not console.is_verbose():
            console.say(f"--> {click.style(step.title, bold=True)}")
        step.execute()
        if step is self.steps[-1]:
            self._versions.finish()

    def _begin(self) -> None:
        # What earlier deploys concluded need not hold at the end of this one.
        console.print_conclusions()
        has_lost_hosts = self._state.failed_hosts != self._failed_hosts
        if self.is_forecast or has_lost_hosts or earlier.has_changed(self._state):
            self._plan_again()
        if self._purpose() is Purpose.DEPLOY:
            self._require_lock()
            lab_version.record()
        self._versions.expect(self.run)
        self._conclude()

    def _plan_again(self) -> None:
        shown = steps.intentions(self.steps)
        self.is_forecast = False
        self._plan(self._reach())
        if self.read_only:
            return
        self._show()
        is_new = not shown.issuperset(steps.intentions(self.steps))
        if is_new and self._state.check_for_changes and not console.agrees():
            raise SparkfleetError("Nothing more was changed. Pass -y to deploy without being asked.")

    def _reach(self) -> list[Cluster]:
        needs_version = self._purpose() is Purpose.DEPLOY or any(role.needs_version for role in self._roles)
        lab_version.check(refusing=needs_version)
        clusters = self._fleet.clusters(self._purpose())
        if not clusters:
            raise SparkfleetError(f"No host of the group {GROUP} is selected. Check --limit.")
        if not (self.read_only or command_line.is_dry()):
            hosts.lock(clusters)
            self._is_locked = True
        # Under the lock, so that no newer install comes between this and the changes.
        self._versions.check(clusters, refusing=needs_version)
        return clusters

    def _purpose(self) -> Purpose:
        if self.read_only:
            return Purpose.REPORT
        if any(role.needs_settings for role in self._roles):
            return Purpose.DEPLOY
        return Purpose.STOP

    def _plan(self, clusters: list[Cluster]) -> None:
        self.run = Run(clusters, dry=not self._is_locked)
        lost = [reason for cluster in clusters for reason in cluster.unreachable.values()]
        # A role that can do without some hosts would report success although it had reached none.
        needs_more = any(role.needs_all for role in self._roles) or not self.run.nodes
        if lost and needs_more and not self.read_only:
            raise SparkfleetError("\n".join([f"{self._unchanged()}, since not every host answers.", *lost]))
        planned = steps.plan(self.run, self._roles, lenient=self.read_only)
        if not self.read_only:
            self.steps = planned

    def _show(self) -> None:
        """Prints the plan, and raises if it has a problem that is not skipped."""
        problems = [item for item in self.run.items if isinstance(item, Problem)]
        skipped = [problem for problem in problems if self.run.skips(problem)]
        standing = [problem for problem in problems if not self.run.skips(problem)]
        warnings = [console.warning(f"skipped: {line}") for line in steps.problem_lines(skipped)]
        lines = list(steps.describe(self.steps))
        if not (self._changes or standing or brevity.fits([*lines, *warnings], brevity.NOTE_LINES)):
            lines = brevity.first([*steps.headlines(self.steps), *warnings], brevity.NOTE_LINES)
            warnings = []
        console.quote("\n".join(["", *lines, *warnings, ""]) if lines or warnings else "")
        if standing:
            lines = [f"{self._unchanged()}, because:", *steps.problem_lines(standing)]
            if any(problem.check for problem in standing):
                lines.append("If a check is wrong about your hosts, add its name to sparkfleet_skip_checks.")
            raise SparkfleetError("\n  ".join(lines))
        if self.is_forecast:
            console.say(f"{_FORECAST}\n")
        if self._changes:
            console.say(f"{costs.sentence(costs.total(self._changes))}\n")
        elif not self.is_forecast:
            console.say("No changes.")

    @property
    def _changes(self) -> list[Change]:
        return [change for step in self.steps for change in step.changes]

    def _unchanged(self) -> str:
        return "Nothing more was changed" if self._has_begun else "Nothing was changed"

    def _conclude(self) -> None:
        texts = [item.text for item in self.run.items if isinstance(item, Conclusion)]
        if not (self.read_only or self._changes):
            texts = brevity.conclusions(texts)
        for text in texts:
            console.conclude(text)

    def _require_lock(self) -> None:
        if not self._is_locked:
            raise SparkfleetError(
                "This run was planned as a dry one, and so without the lock. Nothing was changed. "
                "Deploy again, with -y and without --dry."
            )

    def _fail(self, title: str, reason: str) -> None:
        self.error = secrets.masked(reason)
        heading = click.style(f"{title} failed:", fg="red", bold=True)
        console.conclude(f"{heading}\n{reason}")
