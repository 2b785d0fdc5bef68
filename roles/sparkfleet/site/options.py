"""The options of the running pyinfra command, most of which it keeps out of its state."""

import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

import click
import pyinfra


@cache
def pyinfra_options() -> Mapping[str, Any]:
    """By their names in pyinfra's code. A program that calls pyinfra's API has none.

    Deploys run in greenlets that cannot see click's context, so pyinfra's own parser reads the command line
    again. It knows about `-vy` and PYINFRA_YES, which a search of `sys.argv` does not.
    """
    if not pyinfra.is_cli:
        return {}
    command: click.Command = import_module("pyinfra_cli.cli").cli
    return command.make_context("pyinfra", sys.argv[1:], resilient_parsing=True).params
