"""Diffs as a plan prints them."""

import click

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def coloured(diff: str) -> list[str]:
    """Its lines. They are not indented, so that the diff can be cut out and applied."""
    return [click.style(line, fg=_COLOURS.get(line[:1])) for line in diff.splitlines()]
