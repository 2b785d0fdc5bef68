"""Options that several subcommands take."""

import click

from sparkfleet.site.project import DEFAULT_STACK

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead.")
stack_option = click.option(
    "--stack",
    "name",
    default=DEFAULT_STACK,
    show_default=True,
    help="A name in inventories/stacks, or a path.",
)
