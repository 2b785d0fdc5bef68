"""The options of the running pyinfra command, most of which it keeps out of its state."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import click

_assumed: dict[str, Any] = {}


def pyinfra_options() -> Mapping[str, Any]:
    """By their names in pyinfra's code. A program that calls pyinfra's API has none."""
    # Our own commands ask too, and should not pay for importing it.
    pyinfra = sys.modules.get("pyinfra")
    return _parsed() if pyinfra and pyinfra.is_cli else _assumed


@contextmanager
def assuming(**options: object) -> Iterator[None]:
    """For one of our own commands, which then reads a lab as pyinfra's would with these options."""
    _assumed.update(options)
    try:
        yield
    finally:
        _assumed.clear()


@cache
def _parsed() -> Mapping[str, Any]:
    """Deploys run in greenlets that cannot see click's context, so pyinfra's own parser reads the command
    line again. It knows about `-vy` and PYINFRA_YES, which a search of `sys.argv` does not.
    """
    command: click.Command = import_module("pyinfra_cli.cli").cli
    return command.make_context("pyinfra", sys.argv[1:], resilient_parsing=True).params
