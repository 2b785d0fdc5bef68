"""How much of the inventory a run needs."""

from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path

_BUG_REPORT = b"report.write_file"
_STOPPING = (b"serving.stop", b"serving.restart", b"removal.remove", _BUG_REPORT)
_REPORTING = (b"status.report", b"logs.show", b"bench.measure")


class Purpose(IntEnum):
    """From the least need to the most."""

    STOP = 1  # the hosts and the way to them
    REPORT = 2  # all but the vault and the API key
    DEPLOY = 3  # all of it


def purpose_of(operations: Iterable[str]) -> Purpose:
    """A guess, since pyinfra loads the inventory before any deploy. `apply` holds each role to its needs."""
    files = [Path(word) for word in operations if word.endswith(".py")]
    purposes = []
    for text in (file.read_bytes() for file in files if file.is_file()):
        if any(name in text for name in _STOPPING):
            purposes.append(Purpose.STOP)
        elif any(name in text for name in _REPORTING):
            purposes.append(Purpose.REPORT)
        elif b"sparkfleet" in text:
            purposes.append(Purpose.DEPLOY)
    return max(purposes, default=Purpose.DEPLOY)


def is_bug_report(file: str) -> bool:
    return Path(file).is_file() and _BUG_REPORT in Path(file).read_bytes()
