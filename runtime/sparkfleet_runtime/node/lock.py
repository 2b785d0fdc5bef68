"""One deploy at a time. The kernel drops the lock with the agent that holds it."""

import fcntl
import json
import os
import signal
import time
from contextlib import ExitStack, suppress
from typing import Any

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import RUN, Layout

PATH = RUN / "deploy.lock"
# A controller that lost power or its network never closes its connection.
STALE_SECONDS = 120
_held: list[int] = []


def acquire(layout: Layout, holder: str) -> None:
    if _held:
        return
    other: dict[str, Any] = {}
    # The short wait covers a run that has just ended, whose agent is still leaving.
    for _ in range(20):
        # That agent may take the file and its folder with it.
        with suppress(FileNotFoundError), ExitStack() as closing:
            RUN.mkdir(exist_ok=True)
            # Whoever can open the file can hold the lock.
            handle = os.open(PATH, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            closing.callback(os.close, handle)
            if _take(handle, holder):
                closing.pop_all()
                return
            other = json.loads(files.read(PATH) or "{}")
            # A holder that lives renews the date within seconds, also after the clock was set back.
            if other and abs(time.time() - os.fstat(handle).st_mtime) > STALE_SECONDS:
                with suppress(ProcessLookupError):
                    os.kill(other["pid"], signal.SIGTERM)
        time.sleep(0.1)
    raise SparkfleetError(
        f"another deploy holds the lock: {other.get('holder')}, since {other.get('since')}. Wait for it to "
        f"end. If its controller is gone, the lock lapses within {STALE_SECONDS} s."
    )


def renew() -> None:
    for handle in _held:
        os.utime(handle)


def _take(handle: int, holder: str) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    if not os.fstat(handle).st_nlink:
        return False
    record = {"holder": holder, "pid": os.getpid(), "since": time.strftime("%F %T %Z")}
    os.truncate(handle, 0)
    os.write(handle, json.dumps(record).encode())
    _held.append(handle)
    return True
