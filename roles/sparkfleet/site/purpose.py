"""How much of the inventory a run needs."""

from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path


class Purpose(Enum):
    DEPLOY = auto()  # all of it
    REPORT = auto()  # all but the vault and the API key
    STOP = auto()  # the hosts and the way to them


def purpose_of(operations: Iterable[str]) -> Purpose:
    """A guess, since pyinfra loads the inventory before any deploy. `apply` holds each role to its needs."""
    files = [Path(word) for word in operations if word.endswith(".py")]
    text = b"".join(file.read_bytes() for file in files if file.is_file())
    if b"serving.stop" in text:
        return Purpose.STOP
    if b"status.report" in text:
        return Purpose.REPORT
    return Purpose.DEPLOY
