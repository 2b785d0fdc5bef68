"""Leaves out what pyinfra says of each host and role, since the plan says it once for all.

Its warnings and errors stay, and so does all that it says of the user's own operations. -v brings back
the rest.
"""

import logging
import os
from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import pyinfra
from pyinfra.api.state import State, StateOperationMeta
from pyinfra.context import ctx_host, ctx_state

from sparkfleet import console
from sparkfleet.site.purpose import is_bug_report

# The functions of pyinfra that only announce the stages of a run, and each host's arrival at them.
_ANNOUNCERS = {"cli", "_main", "_handle_commands", "_prepare_deploy_operations", "load_file", "connect"}
_DISCLAIMER = "Detected changes may not include"


def begin(deploy_files: Sequence[str]) -> None:
    """Call it before the logins. A run of the user's own operations alone stays as pyinfra prints it."""
    files = [Path(file) for file in deploy_files if os.path.isfile(file)]
    is_applying = any(b"sparkfleet.release.apply" in file.read_bytes() for file in files)
    if is_applying or any(map(is_bug_report, deploy_files)):
        _drop_announcements()


def hide(roles: Collection[str]) -> None:
    """`roles` gains the hash of each operation that stands for a role."""
    if console.is_verbose():
        return
    _drop_announcements()
    pyinfra.logger.addFilter(lambda record: not _is_result(record, roles))

    operations = vars(import_module("pyinfra.api.operations"))
    operations["log_operation_start"] = partial(_announce_own, operations["log_operation_start"], roles)

    command = vars(import_module("pyinfra_cli.cli"))
    command["print_meta"] = partial(_table_of_own, command["print_meta"], "Detected changes", roles)
    command["print_results"] = partial(_table_of_own, command["print_results"], "Results", roles)
    command["click"] = SimpleNamespace(**{**vars(click), "echo": partial(_echo, roles)})


@cache
def _drop_announcements() -> None:
    if console.is_verbose():
        return
    # Its spinner would draw over our own progress.
    os.environ.setdefault("PYINFRA_PROGRESS", "off")
    pyinfra.logger.addFilter(lambda record: not _is_announcement(record))


def _is_announcement(record: logging.LogRecord) -> bool:
    is_pyinfras = not {"pyinfra", "pyinfra_cli"}.isdisjoint(Path(record.pathname).parts[-3:-1])
    return record.levelno == logging.INFO and record.funcName in _ANNOUNCERS and is_pyinfras


def _is_result(record: logging.LogRecord, roles: Collection[str]) -> bool:
    """Whether it is a host's "Success" or "No changes" for a role."""
    if record.levelno != logging.INFO or record.funcName != "_run_host_op":
        return False
    return ctx_host.isset() and ctx_host.get().executing_op_hash in roles


def _announce_own(
    announce: Callable[..., None], roles: Collection[str], meta: StateOperationMeta, **options: Any
) -> None:
    if not any(ctx_state.get().op_meta[role] is meta for role in roles):
        announce(meta, **options)


def _own_operations(state: State, roles: Collection[str]) -> list[str]:
    return [operation for operation in state.get_op_order() if operation not in roles]


def _table_of_own(table: Callable[[State], None], title: str, roles: Collection[str], state: State) -> None:
    own = _own_operations(state, roles)
    if not own:
        return
    view = copy(state)
    vars(view)["get_op_order"] = lambda: own
    pyinfra.logger.info(f"--> {title}:")
    table(view)


def _echo(roles: Collection[str], message: str = "", **options: Any) -> None:
    """A plan leaves nothing out, so the disclaimer is only for the user's own operations."""
    if _DISCLAIMER not in message or set(ctx_state.get().op_meta).difference(roles):
        click.echo(message, **options)
