"""Kills the processes of the cgroups whose folders are its arguments. Runs as root, with no libraries.

By the time that a listed id is signalled, it may belong to another of this machine's processes. A pidfd stays
with one process. So each is opened first, and signalled only if the group still lists its id afterwards.
"""

import ctypes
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
# A Python that was built for old kernels, as conda's are, has no functions for these.
_PIDFD_OPEN = 434
_PIDFD_SEND_SIGNAL = 424

_libc = ctypes.CDLL(None, use_errno=True)


def kill(listing: Path) -> None:
    ids = sorted(members(listing))
    for start in range(0, len(ids), _BATCH):
        handles = {}
        for pid in ids[start : start + _BATCH]:
            try:
                handles[pid] = _system_call(_PIDFD_OPEN, pid, 0)
            except OSError as error:
                if error.errno not in _GONE:
                    raise
        still_listed = members(listing)
        for pid, handle in handles.items():
            if pid in still_listed:
                with suppress(ProcessLookupError):
                    _system_call(_PIDFD_SEND_SIGNAL, handle, signal.SIGKILL, 0, 0)
            os.close(handle)


def members(listing: Path) -> set[int]:
    try:
        # A process of another PID namespace is listed as 0.
        return set(map(int, listing.read_text().split())) - {0}
    except OSError:
        return set()


def _system_call(*arguments: int) -> int:
    result: int = _libc.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


if __name__ == "__main__":
    for group in sys.argv[1:]:
        for folder, _, _ in os.walk(group):
            kill(Path(folder, "cgroup.procs"))
