"""Filters of system calls, built by libseccomp, which knows each architecture's numbers."""

import ctypes
import errno
import fcntl
import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from sparkfleet.patches.confinement.job import Unavailable

ALLOW = 0x7FFF0000
NOTIFY = 0x7FC00000
_ERRNO = 0x00050000
_MASKED_EQUAL = 7
_WHOLE = 2**64 - 1

# struct seccomp_notif and struct seccomp_notif_resp, with the ioctls that pass them.
_REQUEST = struct.Struct("=QIIiIQ6Q")
_RESPONSE = struct.Struct("=QqiI")
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_CONTINUE = 1


def returns(number: int) -> int:
    """The action that skips the call, and gives this errno. With 0 the call seems to have worked."""
    return _ERRNO | number


@dataclass(frozen=True)
class Argument:
    """Holds for a call whose argument, counted from 0, has this value in the bits of the mask."""

    index: int
    value: int
    mask: int = _WHOLE


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("index", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


@cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL("libseccomp.so.2")
        loaded.seccomp_notify_fd.argtypes = [ctypes.c_void_p]
    except (OSError, AttributeError):
        raise Unavailable("libseccomp 2.5 is missing (apt install libseccomp2)") from None
    loaded.seccomp_init.restype = ctypes.c_void_p
    return loaded


def number_of(name: str) -> int:
    """Negative for a call that this architecture lacks."""
    return int(library().seccomp_syscall_resolve_name(name.encode()))


class Filter:
    """A call in another architecture's convention, such as i386's or x32's, kills its thread."""

    def __init__(self, default: int) -> None:
        self._context = ctypes.c_void_p(library().seccomp_init(ctypes.c_uint32(default)))

    def add(self, action: int, name: str, *arguments: Argument) -> None:
        number = number_of(name)
        if number < 0:
            return
        comparisons = (_Comparison * len(arguments))()
        for place, argument in enumerate(arguments):
            comparisons[place] = _Comparison(argument.index, _MASKED_EQUAL, argument.mask, argument.value)
        result = library().seccomp_rule_add_array(
            self._context, ctypes.c_uint32(action), number, len(arguments), comparisons
        )
        _check(result, f"a rule for {name}")

    def load(self) -> None:
        _check(library().seccomp_load(self._context), "the filter")

    def listener(self) -> int:
        """The descriptor on which a loaded filter's notifications arrive."""
        return int(library().seccomp_notify_fd(self._context))


def _check(result: int, what: str) -> None:
    if result < 0:
        raise Unavailable(f"seccomp refused {what} ({os.strerror(-result)})")


@dataclass(frozen=True)
class Call:
    """A system call that waits for its answer."""

    id: int
    thread: int
    number: int
    args: tuple[int, ...]


def receive(listener: int) -> Call | None:
    """None if the caller has gone in the meantime."""
    buffer = bytearray(_REQUEST.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, buffer)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EINTR):
            return None
        raise
    identity, thread, _, number, _, _, *args = _REQUEST.unpack(buffer)
    return Call(identity, thread, number, tuple(args))


def respond(listener: int, call: Call, error: int | None) -> None:
    """With None the kernel makes the call. Otherwise it ends with that errno, where 0 is success."""
    if error is None:
        response = _RESPONSE.pack(call.id, 0, 0, _CONTINUE)
    else:
        response = _RESPONSE.pack(call.id, 0, -error, 0)
    with suppress(FileNotFoundError):
        fcntl.ioctl(listener, _SEND, response)
