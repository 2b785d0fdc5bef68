"""Shortens a run that changes nothing, most of which is Python starting and ending."""

import ast
import atexit
import gc
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import gevent

from sparkfleet.remote.bundle import compiled_bundle


def start(deploy_files: Sequence[str]) -> None:
    # What has been imported stays until the end, so the collector need not walk it, least of all at exit.
    gc.freeze()
    atexit.register(gc.freeze)
    if deploy_files:
        # It runs when pyinfra first waits, which is for ansible-core or for the logins.
        gevent.spawn(_load, deploy_files)


def _load(deploy_files: Sequence[str]) -> None:
    gc.disable()
    try:
        for file in deploy_files:
            # pyinfra reports what is wrong with a file when it runs it.
            with suppress(OSError, SyntaxError, ValueError, ImportError):
                _import_ours(Path(file))
        compiled_bundle()
    finally:
        gc.freeze()
        gc.enable()


def _import_ours(deploy_file: Path) -> None:
    """Only our own modules, since importing another's may do something."""
    for statement in ast.parse(deploy_file.read_bytes()).body:
        if not isinstance(statement, ast.ImportFrom) or not statement.module:
            continue
        if statement.module.partition(".")[0] == "sparkfleet":
            __import__(statement.module, fromlist=[alias.name for alias in statement.names])
