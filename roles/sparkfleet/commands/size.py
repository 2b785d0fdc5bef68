"""The option `--hosts`, which several subcommands share."""

import click

from sparkfleet_runtime.errors import InputError


def check_hosts(context: click.Context, option: click.Parameter, hosts: int | None) -> int | None:
    if hosts is None:
        return None
    # Imported here: `sandbox run` should not wait for the settings' libraries.
    from sparkfleet.site.fleet import MOST_HOSTS

    if not 1 <= hosts <= MOST_HOSTS:
        raise InputError(f"--hosts is {hosts}. Give a number from 1 to {MOST_HOSTS}, the size of a cluster.")
    return hosts
