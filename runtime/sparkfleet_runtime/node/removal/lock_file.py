"""Every deploy makes the lock's file. A host that has nothing else of ours should not keep it."""

import json
import os
from contextlib import suppress
from pathlib import Path

from sparkfleet_runtime.node import lock


def drop_if_alone() -> None:
    """For a process that is about to end, and may hold the lock."""
    folder = lock.PATH.parent
    with suppress(OSError, ValueError):
        if os.listdir(folder) != [lock.PATH.name]:
            return
        is_holder = json.loads(lock.PATH.read_bytes())["pid"] == os.getpid()
        # A deploy that waits for the lock would get that of a file that no other can find.
        if is_holder and not _is_open_elsewhere():
            lock.PATH.unlink()
            folder.rmdir()


def _is_open_elsewhere() -> bool:
    for process in Path("/proc").glob("[0-9]*"):
        if process.name != str(os.getpid()) and str(lock.PATH) in _open_files(process):
            return True
    return False


def _open_files(process: Path) -> list[str]:
    """The process may end, or close a file, at any moment."""
    found = []
    with suppress(OSError):
        for descriptor in (process / "fd").iterdir():
            with suppress(OSError):
                found.append(os.readlink(descriptor))
    return found
