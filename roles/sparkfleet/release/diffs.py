"""Diffs as a plan prints them."""

import difflib

import click

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def text_diff(name: str, old: str, new: str) -> str:
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), name, name, n=1, lineterm="")
    return "\n".join(lines)


def coloured(diff: str) -> list[str]:
    """Its lines. They are not indented, so that the diff can be cut out and applied."""
    return [click.style(line, fg=_COLOURS.get(line[:1])) for line in diff.splitlines()]
