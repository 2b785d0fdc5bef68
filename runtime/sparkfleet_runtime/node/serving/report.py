"""What a watchdog knows. It is its memory until the node boots again, and all that it tells its peers."""

import json
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, cast

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import RUN

_PATH = RUN / "watch.json"

Phase = Literal["waiting", "starting", "serving", "down"]


class Ran(TypedDict):
    """When a rank ran, by the wall clock, which is how the journal is searched."""

    token: str
    started: float
    ended: float


class Report(TypedDict):
    token: str | None  # of the deployment that this node has taken up; on rank 0, that all are to run
    # New whenever the rank is stopped or the node boots, so that no rank joins a start that it has left.
    ticket: str
    rank: int | None
    pid: int | None  # None until the rank is started under this ticket, and 0 while that is under way
    started: float
    loaded: list[int | None] | None  # the versions of the release's and the artifacts' marks at that time
    trouble: str | None  # how the rank has ended
    excused: bool  # whether that was the node's fault, and not the engine's
    obstacle: str | None  # why the watchdog cannot start or stop it
    warning: str | None  # on what does not keep it from that
    walled: str | None  # the hash of the firewall's settings that were loaded last
    ran_before: Ran | None  # under another token
    # The rest is the head's.
    phase: Phase
    tickets: list[str]  # of the ranks that should run
    failures: int  # in a row
    restarts: int  # after failures, since the node booted
    switching: bool  # whether a deploy has the ranks stop and start, so that it is no outage
    reason: str | None  # for the last restart, or for staying down
    culprits: list[int]
    waiting_for: str | None


def blank() -> Report:
    return Report(
        token=None,
        ticket="",
        rank=None,
        pid=None,
        started=0,
        loaded=None,
        trouble=None,
        excused=False,
        obstacle=None,
        warning=None,
        walled=None,
        ran_before=None,
        phase="waiting",
        tickets=[],
        failures=0,
        restarts=0,
        switching=False,
        reason=None,
        culprits=[],
        waiting_for=None,
    )


def parse(fields: Mapping[str, Any]) -> Report:
    """Another version may have written it, as when a deploy has just replaced the agent."""
    return cast(Report, {**blank(), **fields})


def load(disk: files.Disk) -> Report:
    try:
        return parse(json.loads(disk.read(_PATH)))
    except (FileNotFoundError, ValueError):
        return blank()


def save(disk: files.Disk, report: Report) -> None:
    files.write(_PATH, json.dumps(report), disk=disk)


def describe(report: Report) -> str:
    """One line for the journal."""
    if not report["token"]:
        parts = ["stopped"]
    elif report["trouble"]:
        parts = [f"rank {report['trouble']}"]
    else:
        parts = [f"rank is pid {report['pid']}" if report["pid"] else "idle"]
    parts += filter(None, (report["obstacle"], report["warning"]))
    if report["waiting_for"]:
        parts.append(f"cluster waiting for {report['waiting_for']}")
    elif report["phase"] != "waiting":
        parts.append(f"cluster {report['phase']}")
    if report["reason"] and report["phase"] != "serving":
        # The loss of a node does not count towards sparkfleet_max_restarts.
        count = f" {report['failures']}" if report["failures"] else ""
        parts.append(f"failure{count}: {report['reason']}")
    return "; ".join(parts)
