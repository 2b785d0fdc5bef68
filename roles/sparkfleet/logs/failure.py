"""A cluster's last failure: what the watchdogs said, its first cause, and the lines around that."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sparkfleet.logs import errors, incidents
from sparkfleet.logs.errors import Error, Weight
from sparkfleet.logs.incidents import Incident, Log
from sparkfleet.logs.lines import SYSTEMD, Line, merged
from sparkfleet.logs.reading import from_all
from sparkfleet.logs.source import Source
from sparkfleet_runtime.node.logs import journal

_WATCHDOG_LINES = 10_000
_RUN_LINES = 50_000
_LONGEST_TRACEBACK = 200
# For the watchdog's own delays, and for a killed rank to give its memory back.
_SLACK_SECONDS = 15
_SILENCE = re.compile(r"no token for (\d+) s")
_KERNEL_TOPICS = re.compile(r"NVRM|nvidia|mlx5|\boom|out of memory|segfault|thermal|hung", re.IGNORECASE)


@dataclass(frozen=True)
class Failure:
    incident: Incident
    cause: Error
    lines: list[Line]


@dataclass(frozen=True)
class Finding:
    cluster: str
    failure: Failure | None
    searched_from: float | None  # None if no watchdog has logged anything


def last_failure(cluster: str, sources: Sequence[Source], since: float | None, around: int) -> Finding:
    logs = {source.node.name: log for source, log in from_all(sources, _watchdogs_log).items()}
    oldest = min((log.lines[0].time for log in logs.values() if log.lines), default=None)
    incident = incidents.last_incident(logs)
    if not incident or incident.time < (since or 0):
        return Finding(cluster, None, oldest and max(oldest, since or 0))

    earliest = _earliest_cause(incident, sources[0].node.settings.hang_timeout)

    def read_run(source: Source) -> list[Line]:
        end = incidents.rank_ended(logs[source.node.name].lines, incident.time)
        # From somewhat earlier, for the lines before the cause.
        start = max(incident.began - _SLACK_SECONDS, earliest - 10 * _SLACK_SECONDS)
        lines, _ = source.before([*journal.OURS, "kernel"], end.cursor if end else None, start, _RUN_LINES)
        return [line for line in lines if line.unit != "kernel" or _KERNEL_TOPICS.search(line.text)]

    runs = list(from_all([source for source in sources if source.node.name in logs], read_run).values())
    cause = first_cause(incident, runs, earliest)
    return Finding(cluster, Failure(incident, cause, _around(cause, incident, merged(runs), around)), oldest)


def first_cause(incident: Incident, runs: Sequence[Sequence[Line]], earliest: float) -> Error:
    found = [errors.stated_by(line) for line in incident.reboots]
    for lines in runs:
        run = [line for line in _until_the_next_start(lines, incident) if line.time >= earliest]
        found += errors.errors_in(run, incident.served is not None)
    best = min(found, key=lambda error: (error.weight, error.first.time), default=None)
    # A peer's lost connection says less than the watchdog, unless that knows only of an exit.
    if best and (best.weight < Weight.FOLLOW_ON or "exited with status" in incident.said[0].text):
        return best
    return errors.stated_by(incident.said[0])


def _until_the_next_start(lines: Sequence[Line], incident: Incident) -> Sequence[Line]:
    for place, line in enumerate(lines):
        is_start = line.unit == "rank" and line.pid == SYSTEMD and line.text.startswith("Starting ")
        if line.time > incident.time + (0 if is_start else _SLACK_SECONDS):
            return lines[:place]
    return lines


def _watchdogs_log(source: Source) -> Log:
    lines, _ = source.before(["watchdog"], None, 0, _WATCHDOG_LINES)
    return Log(lines, source.node.rank, source.offsets["boot"], source.end_of_boot)


def _earliest_cause(incident: Incident, hang_timeout: float) -> float:
    """An error after which the engine still served is not the cause."""
    if incident.served is None:
        return incident.began
    silence = _SILENCE.search(incident.said[0].text) if incident.said else None
    seconds = float(silence[1]) if silence else hang_timeout
    return max(incident.served, incident.time - seconds - _SLACK_SECONDS)


def _around(cause: Error, incident: Incident, lines: Sequence[Line], count: int) -> list[Line]:
    def place_of(wanted: Line) -> int:
        if wanted in lines:
            return lines.index(wanted)
        # A quiet node's journal may end long before its power did.
        time = wanted.time if lines and wanted.time >= lines[0].time else incident.time
        return sum(line.time <= time for line in lines) - 1

    first = place_of(cause.first)
    last = min(place_of(cause.last), first + _LONGEST_TRACEBACK)
    return list(lines[max(0, first - count) : last + 1 + count])
