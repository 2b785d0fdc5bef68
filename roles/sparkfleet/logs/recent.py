"""The end of a node's logs."""

from dataclasses import dataclass

from sparkfleet.logs import output
from sparkfleet.logs.lines import Line, merged
from sparkfleet.logs.source import Source
from sparkfleet.site.settings.logs import MOST_LINES
from sparkfleet_runtime.node.logs import journal


@dataclass(frozen=True)
class Amount:
    since: float | None
    lines: int  # of each unit, so that a busy rank does not crowd its watchdog out


def read(source: Source, amount: Amount) -> tuple[list[Line], list[str]]:
    """Returns the lines and the warnings. The source's position is then just after the lines."""
    end = source.node.call(journal.end)
    logs, warnings = [], []
    if end["cursor"]:
        for unit in journal.OURS:
            lines, is_cut = source.before([unit], end["cursor"], amount.since or 0, amount.lines)
            logs.append(lines)
            if is_cut and lines and amount.since is not None:
                warnings.append(_about_the_limit(lines[0], amount.lines))
    source.position = end
    return merged(logs), warnings


def _about_the_limit(first: Line, limit: int) -> str:
    remedy = f"Raise sparkfleet_logs_lines, up to {MOST_LINES}."
    if limit == MOST_LINES:
        remedy = "journalctl on the host has the rest."
    return (
        f"{first.host}: the {first.unit} has logged more than the limit of {limit} lines since then, "
        f"so those before {output.for_people(first.time)} are left out. {remedy}"
    )
