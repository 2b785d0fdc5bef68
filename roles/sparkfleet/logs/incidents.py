"""Finds a cluster's last failure in what its watchdogs have logged, those of 0.1.0 too.

A planned stop kills the ranks just as a failure does, so only the watchdogs can tell the two apart.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sparkfleet.logs.lines import SYSTEMD, Line

_STATE = re.compile(r"(stopped|idle|rank .*?|exited with .*?|was ended by .*?|ran out of .*?)(;|$)")
_RUNNING = "rank is pid "
_NO_RANK = ("idle", "stopped")
_UNDER_WAY = re.compile(r"; cluster (starting|serving)(;|$)")
_SERVING = re.compile(r"; cluster serving(;|$)")
_REASON = re.compile(r"; failure(?: \d+)?: (.*)")
_TRIAL = re.compile(r"the trial of release \S+ has ended as failed")
_PLANNED_END = re.compile(r": (the cluster was stopped|.* ended the trial|a speed-up failed its check)$")
_FORGOTTEN = ": the node of rank 0 restarted"
_NO_HEAD = re.compile(r"rank 0's watchdog cannot be reached[^;]*")
_AT_ONCE_SECONDS = 30


@dataclass(frozen=True)
class Log:
    """What one node's watchdog has logged."""

    lines: Sequence[Line]
    rank: int
    boot: str  # the present one
    end_of_boot: Callable[[str], float | None]


@dataclass(frozen=True)
class Incident:
    time: float  # at which it was noticed
    said: list[Line]  # by the watchdogs, without the rest of their lines
    reboots: list[Line]  # in our words
    began: float  # the start of the ranks that failed
    served: float | None  # from when, if they did
    healed: float | None


def last_incident(logs: Mapping[str, Log]) -> Incident | None:
    everything = [line for log in logs.values() for line in log.lines]
    starts = [line.time for log in logs.values() for line in _starts(log.lines)]
    head = next((log.lines for log in logs.values() if log.rank == 0), [])
    stops = [line for line in everything if line.text.partition(";")[0] == "stopped"]

    said = [line for log in logs.values() for line in (*_failures(log.lines), *_failed_trials(log.lines))]
    for log in logs.values():
        # A worker cannot tell a failure from rank 0's planned stop. It counts only for want of rank 0's word.
        said += [line for line in _troubles(log.lines) if not head or line.time < head[0].time]
    said = [line for line in said if not _follows_a_stop(line, stops, starts)]
    reboots = [line for log in logs.values() if (line := _last_reboot(log))]
    if not (said or reboots):
        return None

    last = max(line.time for line in (*said, *reboots))
    began = _began(logs, last)
    reboots = [line for line in reboots if line.time >= began]
    said = [line for line in said if line.time >= max(began, last - _AT_ONCE_SECONDS)]
    said.sort(key=lambda line: line.time)
    noticed = said[0].time if said else min(line.time for line in reboots)
    serving = [line.time for line in everything if _SERVING.search(line.text)]
    served = min((time for time in serving if began <= time <= noticed), default=None)
    next_start = min((time for time in starts if time > last), default=float("inf"))
    healed = min((time for time in serving if time >= next_start), default=None)
    return Incident(noticed, said, reboots, began, served, healed)


def rank_ended(lines: Sequence[Line], after: float) -> Line | None:
    """The watchdog's first line from then on by which its rank of that time was gone."""
    for line in _states(lines):
        if line.time >= after and line.text.startswith(_NO_RANK):
            return line
    return None


def _states(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if line.pid != SYSTEMD and _STATE.match(line.text)]


def _changes(lines: Sequence[Line]) -> Iterator[tuple[str, Line]]:
    """Each state, after the text of the one before it. A boot forgets the state."""
    before = None
    for line in _states(lines):
        yield (before.text if before and before.boot == line.boot else ""), line
        before = line


def _starts(lines: Sequence[Line]) -> Iterator[Line]:
    """Rank 0 announces a start. A worker tells only of its own process."""
    for before, line in _changes(lines):
        if _UNDER_WAY.search(before):
            continue
        is_new = before.partition(";")[0] != line.text.partition(";")[0]
        if _UNDER_WAY.search(line.text) or (line.text.startswith(_RUNNING) and is_new):
            yield line


def _began(logs: Mapping[str, Log], time: float) -> float:
    """The start of the last run before that time, by rank 0's word if there is any."""
    latest = {}
    for log in logs.values():
        latest[log.rank] = max((line.time for line in _starts(log.lines) if line.time <= time), default=0)
    return latest.get(0) or min(filter(None, latest.values()), default=0)


def _failures(lines: Sequence[Line]) -> Iterator[Line]:
    """Rank 0 repeats the reason until the cluster serves again. It is new where a run has just ended."""
    for before, line in _changes(lines):
        reason = _REASON.search(line.text)
        if reason and not _UNDER_WAY.search(line.text) and (not before or _UNDER_WAY.search(before)):
            yield replace(line, text=reason[1])


def _failed_trials(lines: Sequence[Line]) -> Iterator[Line]:
    ended = None
    for line in lines:
        if trial := _TRIAL.match(line.text):
            # After a reboot, the watchdog no longer knows that it has ended this trial before.
            is_repeated = trial[0] == ended and _FORGOTTEN in line.text
            if not is_repeated and not _PLANNED_END.search(line.text):
                yield line
            ended = trial[0]


def _troubles(lines: Sequence[Line]) -> Iterator[Line]:
    for before, line in _changes(lines):
        if not before.startswith(_RUNNING):
            continue
        no_head = _NO_HEAD.search(f"{before};{line.text}")
        if line.text.startswith(_RUNNING):
            # A silence that has passed with the rank still running was only the watchdog's.
            if no_head and no_head[0] in line.text and line is lines[-1]:
                yield replace(line, text=no_head[0])
        elif not line.text.startswith(_NO_RANK):
            yield replace(line, text=line.text.partition(";")[0])
        elif no_head:
            yield replace(line, text=no_head[0])


def _follows_a_stop(line: Line, stops: Sequence[Line], starts: Sequence[float]) -> bool:
    """stop.py may reach a worker first, and rank 0 then misses that rank for a moment."""
    if _TRIAL.match(line.text):
        return False
    began = max((time for time in starts if time <= line.time), default=0)
    earliest = max(began, line.time - _AT_ONCE_SECONDS)
    return any(earliest < stop.time < line.time for stop in stops)


def _last_reboot(log: Log) -> Line | None:
    """The last boot that ended while the rank ran."""
    last_states = {line.boot: line for line in _states(log.lines)}
    for boot, state in reversed(last_states.items()):
        if boot == log.boot or state.text.startswith(_NO_RANK):
            continue
        of_systemd = [line for line in log.lines if line.boot == boot and line.pid == SYSTEMD]
        stops = [line for line in of_systemd if line.text.startswith("Stop") and line.time > state.time]
        if stops and not of_systemd[-1].text.startswith("Start"):
            return replace(stops[-1], text="the node was rebooted or shut down while its rank ran")
        text = "the node lost power, froze or was reset: its journal ends with no shutdown"
        return replace(state, time=log.end_of_boot(boot) or state.time, text=text)
    return None
