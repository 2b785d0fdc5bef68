"""Landlock, by which a process limits the files that it and its children may open. It needs no privileges."""

import os
import stat
import struct

from sparkfleet.patches.confinement import libc
from sparkfleet.patches.confinement.job import Job, Unavailable

# These numbers are the same on x86-64 and aarch64.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_VERSION = 1
_PATH_BENEATH = 1

_EXECUTE = 1 << 0
_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_READ_DIR = 1 << 3
_MAKE_CHAR = 1 << 6
_MAKE_BLOCK = 1 << 11
_REFER = 1 << 13
_TRUNCATE = 1 << 14
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE


def abi() -> int:
    try:
        return libc.call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:
        raise Unavailable("this kernel offers no Landlock, which came with Linux 5.13") from None


def restrict(job: Job, version: int) -> None:
    """What later versions add, for devices, sockets and signals, is left to seccomp on every kernel."""
    handled = _REFER - 1
    if version >= 2:
        handled |= _REFER
    if version >= 3:
        handled |= _TRUNCATE
    attributes = struct.pack("=Q", handled)
    ruleset = libc.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for path in job.listable:
        _allow(ruleset, path, _READ_DIR)
    for path in [*job.readable, f"/proc/{os.getpid()}"]:
        _allow(ruleset, path, _EXECUTE | _READ_FILE | _READ_DIR)
    for path in [*job.writable, job.output, os.devnull]:
        _allow(ruleset, path, handled & ~(_MAKE_CHAR | _MAKE_BLOCK))
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        # Without a rule the path stays closed.
        return
    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
        rights &= _FILE_RIGHTS
    libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    os.close(descriptor)
