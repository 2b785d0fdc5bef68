"""What a confined program is given, and how it ended. Plain values, since both travel as JSON."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from sparkfleet_runtime.errors import SparkfleetError

# What a program may be refused. A look is a harmless glance at a path that matches `Job.watched`.
WRITE = "write"
READ = "read"
NETWORK = "network"
LOOK = "look"


class Unavailable(SparkfleetError):
    """This system cannot confine a program, and nothing has run. The message says what it lacks."""


@dataclass(frozen=True)
class Job:
    """Paths are absolute and hold no links. A folder stands for all that lies under it."""

    command: list[str]
    cwd: str
    env: dict[str, str]
    time_limit: float
    output: str  # the file that takes standard output and error
    writable: list[str]
    readable: list[str]
    listable: list[str] = field(default_factory=list)  # folders whose names it may read, but not their files
    optional: list[str] = field(default_factory=list)  # paths that it is refused without remark
    watched: str = ""  # a regular expression for paths


@dataclass(frozen=True)
class Ending:
    status: int | None  # None at the time limit
    refused: dict[str, str] = field(default_factory=dict)  # the first path or address of each kind


def is_under(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(f"{folder}/") for folder in folders)
