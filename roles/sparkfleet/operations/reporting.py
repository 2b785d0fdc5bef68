"""What a patch operation prints, and the commands that it hands to pyinfra."""

from textwrap import indent
from weakref import WeakKeyDictionary

from pyinfra import logger
from pyinfra.api.arguments import ConnectorArguments
from pyinfra.api.command import PyinfraCommand
from pyinfra.api.host import Host
from pyinfra.api.state import State

from sparkfleet import console
from sparkfleet.operations.forecast import follows_other_changes, memory_of
from sparkfleet.operations.planning import Plan
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.git import unified_diff
from sparkfleet.release.diffs import coloured
from sparkfleet.site import secrets
from sparkfleet.site.options import pyinfra_options
from sparkfleet_runtime.errors import SparkfleetError

# For each run, the host under which a diff was printed.
_printed: WeakKeyDictionary[State, dict[str, str]] = WeakKeyDictionary()


class Write(PyinfraCommand):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan

    def __repr__(self) -> str:
        return f"Write({self._plan.outcome.name}, {self._plan.root})"

    def execute(self, state: State, host: Host, connector_arguments: ConnectorArguments) -> bool:
        try:
            self._plan.carry_out()
        except (SparkfleetError, OSError) as error:
            _log_error(host, explain(error))
            return False
        return True


class Fail(PyinfraCommand):
    """An exception would end the run of every host, and pass over _ignore_errors and _retries."""

    def __init__(self, message: str) -> None:
        super().__init__()
        self._message = message

    def __repr__(self) -> str:
        return "Fail()"

    def execute(self, state: State, host: Host, connector_arguments: ConnectorArguments) -> bool:
        _log_error(host, self._message)
        return False


def explain(error: Exception) -> str:
    if isinstance(error, Conflict) and error.detail:
        return f"{error}\n{indent(error.detail, '  ')}"
    if isinstance(error, PermissionError):
        return f"{error}. Give the operation a user who may, as with _sudo=True."
    return str(error)


def show(host: Host, plan: Plan, present: bool) -> None:
    """Prints the diff before any change. With -y that takes --diff, as for pyinfra's own operations."""
    state, shown = host.state, memory_of(host).shown
    operation = str(host.current_op_hash)
    if state.is_executing and operation not in shown and not state.config.DIFF:
        return
    diff = unified_diff(plan.update.series.changes).decode(errors="replace")
    if shown.get(operation) == diff:
        return
    shown[operation] = diff
    if plan.is_interrupted:
        host.log(f"Will first undo what an interrupted run left in {plan.root}")
    if not plan.is_due:
        return
    outcome = plan.outcome
    doing = f"patch {plan.root} with {outcome.name}" if present else f"take {outcome.name} out of {plan.root}"
    host.log(secrets.without_known(f"Will {doing}: {outcome.reason}"))
    printed = _printed.setdefault(state, {})
    if printed.get(diff, host.name) != host.name:
        host.log(f"The diff is the same as on {printed[diff]}")
    elif diff:
        printed[diff] = host.name
        console.quote("\n".join(coloured(diff)))


def postpone(host: Host, error: Exception) -> None:
    """For an operation whose tree may yet be made. Its diff is then printed when it runs."""
    memory_of(host).shown[str(host.current_op_hash)] = ""
    host.log(
        f"The patch is planned when its turn comes, after the earlier changes. For now: {explain(error)}"
    )


def foretell_failure(host: Host, message: str) -> None:
    """While pyinfra prepares. The operation fails at its turn, which a dry run does not have."""
    arguments = host.current_op_global_arguments
    if follows_other_changes(host):
        message += "\nThat is the host as it is now. An earlier operation may mend it."
    _log_error(host, message)
    is_excused = arguments and (arguments["_ignore_errors"] or arguments["_if"])
    if pyinfra_options().get("dry") and not is_excused:
        # State.fail_hosts would end the run before the plan is printed.
        host.state.failed_hosts.add(host)


def _log_error(host: Host, message: str) -> None:
    for line in secrets.without_known(message).splitlines():
        host.log_styled(line, fg="red", log_func=logger.error)
