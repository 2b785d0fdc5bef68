"""Every deploy makes the lock's file. A host that has nothing else of ours should not keep it."""

import json
import os
from contextlib import suppress

from sparkfleet_runtime.node import lock


def drop_if_alone() -> None:
    """For a process that is about to end, and may hold the lock."""
    folder = lock.PATH.parent
    with suppress(OSError, ValueError):
        if os.listdir(folder) != [lock.PATH.name]:
            return
        is_holder = json.loads(lock.PATH.read_bytes())["pid"] == os.getpid()
        # A deploy that waits for the lock sees that the file has gone, and makes another.
        if is_holder:
            lock.PATH.unlink()
            folder.rmdir()
