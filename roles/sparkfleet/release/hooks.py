"""Joins `apply` to the later stages of pyinfra's command, which has no hooks of its own for them."""

import inspect
import sys
from collections.abc import Collection, Sequence
from functools import cache, partial
from importlib import import_module
from typing import NoReturn

import pyinfra
from pyinfra.api import util
from pyinfra.api.operations import run_ops
from pyinfra.api.state import State

from sparkfleet.release import command_line, earlier, plan_json, quiet
from sparkfleet.release.deploy import Deploy
from sparkfleet.site.options import pyinfra_options


def install(state: State, deploys: Sequence[Deploy], operations: Collection[str]) -> None:
    """Both are still empty. They gain each call of `apply`, and the hashes of the operations that it adds."""
    if not pyinfra.is_cli:
        return
    quiet.hide(operations)
    command = vars(import_module("pyinfra_cli.cli"))
    if pyinfra_options().get("no_wait"):
        command["run_ops"] = _run_in_step
    command["print_run_json"] = partial(plan_json.print_run, deploys)
    command["_exit"] = partial(_exit, state, deploys)

    # pyinfra orders operations by line numbers, and would look up each frame's source for every host.
    vars(util)["stack"] = partial(inspect.stack, context=0)
    vars(util)["getframeinfo"] = partial(inspect.getframeinfo, context=0)

    # pyinfra resets its configuration after it has loaded each deploy file.
    reset = state.config.reset_locked_state

    def after_file() -> None:
        reset()
        _end_a_lone_report(state, deploys)

    vars(state.config)["reset_locked_state"] = after_file


def is_serial() -> bool:
    return bool(pyinfra_options().get("serial"))


def print_refused_plan(state: State, deploys: Sequence[Deploy]) -> None:
    """A program that reads the plan needs it most when it has problems."""
    if pyinfra_options().get("json_output") and not deploys[-1].read_only:
        _print_once(state, tuple(deploys))


@cache
def _print_once(state: State, deploys: tuple[Deploy, ...]) -> None:
    """Each host's greenlet is refused."""
    plan_json.print_run(deploys, state, dry=True)


def _run_in_step(state: State, serial: bool, no_wait: bool) -> None:
    """Passes over --no-wait, with which a fast host would start `apply` early, and a failure exits 0."""
    run_ops(state, serial=serial)


def _end_a_lone_report(state: State, deploys: Sequence[Deploy]) -> None:
    """Keeps pyinfra's empty tables, and its own JSON, out of a run that only reports."""
    is_last_file = state.current_op_file_number == len(command_line.deploy_files()) - 1
    if is_last_file and deploys and deploys[-1].read_only and not earlier.any_operation(state):
        _exit(state, deploys)


def _exit(state: State, deploys: Sequence[Deploy]) -> NoReturn:
    """Only the last deploy's report counts, since a later deploy may have mended what a report found."""
    status = deploys[-1].run.exit_status if deploys else None
    if status:
        sys.exit(status)
    if status == 0 and deploys[-1].owns_output and not earlier.any_operation(state):
        # The role has named the hosts that it could not reach, and has judged by the others.
        sys.exit(0)
    sys.exit(1 if state.failed_hosts else 0)
