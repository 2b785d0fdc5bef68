"""A benchmark, as text."""

from collections.abc import Iterator
from datetime import datetime

import click

from sparkfleet.bench import workload
from sparkfleet.bench.earlier import Earlier
from sparkfleet.bench.outcome import Outcome, Row
from sparkfleet_runtime.node.bench.figures import Round
from sparkfleet_runtime.node.bench.rounds import name_streams

_COLUMNS = (
    "streams",
    "first token",
    "tokens/s",
    "a stream",
    "drafts accepted",
    "GB a token",
    "ceiling",
    "share",
)


def render(outcome: Outcome) -> Iterator[str]:
    if outcome.error:
        yield f"{click.style('error:', fg='red', bold=True)} {outcome.name} was not measured: {outcome.error}"
        return
    assert outcome.workload
    yield f"{outcome.name}: {outcome.launch}; {workload.in_words(outcome.workload)}"
    if outcome.rounds:
        yield from _table([list(_COLUMNS), *map(_cells, outcome.rounds)])
    if outcome.earlier:
        yield from _comparison(outcome.earlier, outcome.rounds)
    yield from outcome.remarks


def _table(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(text.rjust(width) for text, width in zip(row, widths, strict=True))


def _cells(row: Row) -> list[str]:
    size, ceiling, share = row["bytes_per_token"], row["ceiling_tokens_per_second"], row["share_of_ceiling"]
    return [
        str(row["streams"]),
        _seconds(row["first_token_seconds"]),
        f"{row['tokens_per_second']:.1f}",
        f"{row['stream_tokens_per_second']:.1f}",
        _accepted(row),
        f"{size / 1e9:#.3g}" if size else "-",
        f"{ceiling:.1f}" if ceiling else "-",
        f"{share:.0%}" if share else "-",
    ]


def _comparison(earlier: Earlier, rows: list[Row]) -> Iterator[str]:
    time = datetime.fromisoformat(earlier.time).astimezone()
    yield f"Since {earlier.launch}, measured {time:%Y-%m-%d %H:%M %Z}:"
    for line in earlier.differences:
        yield f"  {line}"
    for old, new in zip(earlier.rounds, rows, strict=True):
        change = new["change"]
        assert change
        rates = f"{old['tokens_per_second']:.1f} -> {new['tokens_per_second']:.1f}"
        waits = f"{_seconds(old['first_token_seconds'])} -> {_seconds(new['first_token_seconds'])}"
        parts = [
            f"tokens/s {rates} ({change['tokens_per_second']:+.0%})",
            f"first token {waits} ({change['first_token_seconds']:+.0%})",
        ]
        if old["drafts"] and new["drafts"]:
            parts.append(f"drafts accepted {_accepted(old)} -> {_accepted(new)}")
        yield f"  {name_streams(new['streams'])}: {', '.join(parts)}"


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"


def _accepted(measured: Round) -> str:
    drafts = measured["drafts"]
    return f"{drafts['accepted'] / drafts['proposed']:.0%}" if drafts else "no drafts"
