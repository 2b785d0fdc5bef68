"""The calls into Linux that Python does not wrap."""

import ctypes
import os

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_OVERRIDE = 1 << 1
# This number is the same on x86-64 and aarch64.
_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *args: object) -> int:
    # Integers go as longs, since a variadic function reads whole registers.
    values = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = getattr(_libc, name)(*values)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def pidfd_open(pid: int) -> int:
    """`os` lacks it in a Python that was built for old kernels, as conda's are."""
    return call("syscall", _PIDFD_OPEN, pid, 0)


def signal_at_parents_death(number: int) -> None:
    call("prctl", _PR_SET_PDEATHSIG, number, 0, 0, 0)


def adopt_orphans() -> None:
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def drop_privileges() -> None:
    """Drops them for good, so that no program which this process starts regains them.

    Root keeps only its way past file modes, which it needs under sudo to reach a script or a Python in
    someone's home. Landlock holds against that too.
    """
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    # Effective, permitted and inheritable: first the low words, then the high ones.
    sets = (ctypes.c_uint32 * 6)()
    call("capget", header, sets)
    kept = sets[1] & _CAP_DAC_OVERRIDE
    call("capset", header, (ctypes.c_uint32 * 6)(kept, kept, 0, 0, 0, 0))
