"""Mends the places where pyinfra's command exits 0 from a run that it did not finish."""

import os
import runpy
import signal
import sys
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import NoReturn

import click
import pyinfra
from gevent.lock import Semaphore
from pyinfra.api.connect import connect_all
from pyinfra.api.exceptions import DeployError, PyinfraError
from pyinfra.api.state import State, StateStage
from pyinfra.context import state

from sparkfleet import console
from sparkfleet.release import lab_version, preload, quiet, streams
from sparkfleet.site.options import pyinfra_options
from sparkfleet.site.purpose import is_bug_report
from sparkfleet.ssh import connector
from sparkfleet_runtime.errors import SparkfleetError

_leaving = Semaphore()


def is_dry() -> bool:
    """Whether pyinfra will end this run before it executes an operation."""
    options = pyinfra_options()
    if options.get("dry") or options.get("debug_facts") or options.get("debug_operations"):
        return True
    return bool(options.get("json_output")) and not options.get("yes")


def deploy_files() -> list[str]:
    return [word for word in pyinfra_options().get("operations") or () if word.endswith(".py")]


@cache
def take_over() -> None:
    """Call it first in an inventory file, so that it covers the logins too. `apply` calls it otherwise."""
    connector.install()
    if pyinfra.is_cli:
        streams.protect()
        quiet.begin(deploy_files())
        signal.signal(signal.SIGINT, _interrupted)
        # Its own prompt takes "y" for no, and ends in a traceback when there is no input.
        vars(import_module("pyinfra_cli.cli"))["_do_confirm"] = _confirm
        for file in filter(is_bug_report, deploy_files()):
            vars(import_module("pyinfra_cli.cli"))["connect_all"] = partial(_connect_or_report, file)
        _compare_versions()
        preload.start(deploy_files())


def refuse(reason: str) -> NoReturn:
    """pyinfra's command would put one of our own source lines before the reason."""
    if not pyinfra.is_cli:
        raise DeployError(reason)
    console.conclude(click.style("error: ", fg="red", bold=True) + reason)
    # Each host's greenlet gets here. A second exit, while the first is under way, prints a traceback.
    _leaving.acquire()
    sys.exit(1)


def _compare_versions() -> None:
    """Before the inventory is read, where an older install would trip over a newer setting."""
    try:
        lab_version.check(refusing=lab_version.changes_hosts(deploy_files()))
    except SparkfleetError as error:
        refuse(str(error))


def _connect_or_report(file: str, run_state: State) -> None:
    """pyinfra runs no deploy if it reaches no host, and a report is due then too."""
    try:
        connect_all(run_state)
    except PyinfraError:
        runpy.run_path(file)


def _interrupted(*_: object) -> NoReturn:
    """Raises nothing: that would end only the greenlet that happens to run. Nodes are safe from any kill."""
    with suppress(OSError):
        os.write(2, b"\nInterrupted. Deploy again to finish or undo what was under way.\n")
    os._exit(130)


def _confirm(message: str) -> bool:
    if "fail" in message:
        # Whether to go on without some hosts. Before any change, that is for the roles to say.
        return state.current_stage == StateStage.Connect
    if not any(meta.ops_change for meta in state.meta.values()):
        return True
    if console.agrees():
        return True
    console.conclude("Nothing was changed. Pass -y to deploy without being asked.")
    sys.exit(1)
