"""Kills the processes of the cgroups whose folders are its arguments. Runs as root, with no libraries.

By the time that a listed id is signalled, it may belong to another of this machine's processes. A pidfd stays
with one process. So each is opened first, and signalled only if the group still lists its id afterwards.
"""

import errno
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

# Each is an open file, and a process may be allowed only 1024.
_BATCH = 256
# What kernels answer for a process that has ended, or whose id now names a thread.
_GONE = (errno.ESRCH, errno.EINVAL, errno.ENOENT)


def kill(listing: Path) -> None:
    ids = sorted(members(listing))
    for start in range(0, len(ids), _BATCH):
        handles = {}
        for pid in ids[start : start + _BATCH]:
            try:
                handles[pid] = os.pidfd_open(pid)
            except OSError as error:
                if error.errno not in _GONE:
                    raise
        still_listed = members(listing)
        for pid, handle in handles.items():
            if pid in still_listed:
                with suppress(ProcessLookupError):
                    signal.pidfd_send_signal(handle, signal.SIGKILL)
            os.close(handle)


def members(listing: Path) -> set[int]:
    try:
        # A process of another PID namespace is listed as 0.
        return set(map(int, listing.read_text().split())) - {0}
    except OSError:
        return set()


if __name__ == "__main__":
    for group in sys.argv[1:]:
        for folder, _, _ in os.walk(group):
            kill(Path(folder, "cgroup.procs"))
