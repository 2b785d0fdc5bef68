"""Verdicts as a table for the terminal."""

from collections.abc import Iterable, Sequence
from textwrap import indent

import click

from sparkfleet.patches.verdicts import Outcome

_COLOURS = {"applies": "green", "applied": "green", "conflict": "red", "not-applicable": "yellow"}


def table(rows: Iterable[Sequence[str]]) -> str:
    cells = list(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            _paint(cell) + " " * (width - len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    )


def details(outcomes: Iterable[Outcome]) -> str:
    """What each conflict shows of the tree, under the patch's name."""
    blocks = [f"{outcome.name}:\n{indent(outcome.detail, '  ')}" for outcome in outcomes if outcome.detail]
    return "\n\n".join(blocks)


def _paint(cell: str) -> str:
    return click.style(cell, fg=_COLOURS[cell]) if cell in _COLOURS else cell
