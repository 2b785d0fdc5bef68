"""What a watchdog knows. It is its memory across restarts, and all that it tells its peers."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypedDict, cast

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import RUN

_PATH = RUN / "watch.json"

Phase = Literal["waiting", "starting", "serving", "down"]


@dataclass
class Report:
    token: str | None = None  # of the deployment; None while stopped
    # New whenever the rank is stopped or the node boots, so that no rank joins a start that it has left.
    ticket: str = ""
    rank: int | None = None
    pid: int | None = None  # None until the rank is started under this ticket
    started: float = 0
    trouble: str | None = None  # this node's own
    # The rest is the head's.
    phase: Phase = "waiting"
    tickets: list[str] = field(default_factory=list)  # of the ranks that should run
    serving_since: float | None = None
    failures: int = 0
    reason: str | None = None  # for the last restart, or for staying down
    culprits: list[int] = field(default_factory=list)
    waiting_for: str | None = None


class Fields(TypedDict):
    """A report as the controller gets it, for `Report(**fields)`."""

    token: str | None
    ticket: str
    rank: int | None
    pid: int | None
    started: float
    trouble: str | None
    phase: Phase
    tickets: list[str]
    serving_since: float | None
    failures: int
    reason: str | None
    culprits: list[int]
    waiting_for: str | None


def fields_of(report: Report) -> Fields:
    """All of them, also where an older watchdog wrote fewer, because `parse` has filled in the rest."""
    return cast(Fields, asdict(report))


def load(disk: files.Disk) -> Report:
    try:
        return parse(json.loads(disk.read(_PATH)))
    except FileNotFoundError:
        return Report()


def save(disk: files.Disk, report: Report) -> None:
    files.write(_PATH, json.dumps(asdict(report)), disk=disk)


def parse(fields: dict[str, Any]) -> Report:
    """Peers may run another version for a moment, while a deploy replaces the agent."""
    return Report(**{name: fields[name] for name in fields.keys() & Report.__annotations__.keys()})
