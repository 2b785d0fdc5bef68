"""Mends the places where pyinfra's command exits 0 from a run that it did not finish."""

import signal
import sys
from collections.abc import Callable
from importlib import import_module
from typing import NoReturn

import click
import pyinfra

from sparkfleet.release import console


def is_dry() -> bool:
    """pyinfra keeps these flags out of its state."""
    return "--dry" in sys.argv or ("--json" in sys.argv and not {"-y", "--yes"} & set(sys.argv))


def take_over(pending: Callable[[], bool]) -> None:
    """`pending` says whether there is anything to confirm."""
    if pyinfra.is_cli:
        signal.signal(signal.SIGINT, _interrupted)
        # Its own prompt takes "y" for no, and ends in a traceback when there is no input.
        vars(import_module("pyinfra_cli.cli"))["_do_confirm"] = lambda message: _confirm(message, pending)


def _interrupted(*_: object) -> NoReturn:
    console.conclude("Interrupted. Deploy again to finish or undo what was under way.")
    sys.exit(130)


def _confirm(message: str, pending: Callable[[], bool]) -> bool:
    if "fail" in message:  # whether to go on without some hosts
        return False
    if not pending():
        return True
    try:
        if click.confirm("\nMake these changes?", default=True, err=True):
            return True
    except click.Abort:
        pass
    console.conclude("Nothing was changed. Pass -y to deploy without being asked.")
    sys.exit(1)
