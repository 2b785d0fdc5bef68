"""What the build has noted of itself since this boot, and what its log says of its last step."""

import json
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.builds.job import COUNTER, HEADING
from sparkfleet_runtime.node.layout import RUN

_PATH = RUN / "fusions-build.json"


class Notes(TypedDict):
    waiting_for: str | None
    log: str | None
    working: bool  # Still set at a start, it shows that the attempt before was killed.
    kills: int


def load() -> Notes:
    blank = Notes(waiting_for=None, log=None, working=False, kills=0)
    notes: Notes = blank | json.loads(files.read(_PATH) or "{}")
    return notes


def save(notes: Notes) -> None:
    files.write(_PATH, json.dumps(notes))


def clear() -> None:
    _PATH.unlink(missing_ok=True)


def last_step(log: Path) -> tuple[str | None, list[str]]:
    """The step's title, and the lines that it has printed."""
    title: str | None = None
    lines: list[str] = []
    for line in (files.read(log) or "").splitlines():
        if heading := HEADING.match(line):
            title, lines = heading[1], []
        else:
            lines.append(line)
    return title, lines


def last_count(lines: list[str]) -> str | None:
    for line in reversed(lines):
        if found := COUNTER.match(line.lstrip()):
            return found[1]
    return None
