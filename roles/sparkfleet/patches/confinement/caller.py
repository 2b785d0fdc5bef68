"""Reads the arguments of a waiting system call out of the process that made it."""

import ctypes
import os
import re
import socket

from sparkfleet.patches.confinement.seccomp import Call

_AT_FDCWD = -100
_PATH_MAX = 4096
_STREAMS = {"/dev/stdin": "/dev/fd/0", "/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}


def memory(thread: int, address: int, size: int) -> bytes:
    """Reads a thread's memory. It returns fewer bytes than `size` if the mapping ends sooner."""
    descriptor = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(descriptor, size, ctypes.c_int64(address).value)
    finally:
        os.close(descriptor)


def integer(call: Call, index: int) -> int:
    """An argument of C's type int, of which the kernel ignores the upper half."""
    return ctypes.c_int(call.args[index]).value


def text(call: Call, index: int | None) -> str:
    if index is None or not call.args[index]:
        return ""
    raw = memory(call.thread, call.args[index], _PATH_MAX)
    return os.fsdecode(raw.partition(b"\0")[0])


def path(call: Call, folder_index: int | None, name_index: int | None) -> str:
    """A path by which this process reaches the file that the caller means."""
    process = f"/proc/{call.thread}"
    name = text(call, name_index)
    if name.startswith("/"):
        name = _STREAMS.get(name, name)
        return re.sub(r"^/(proc/self|proc/thread-self|dev(?=/fd/))(?=/)", process, name)
    folder = _AT_FDCWD if folder_index is None else integer(call, folder_index)
    start = f"{process}/cwd" if folder == _AT_FDCWD else f"{process}/fd/{folder}"
    return f"{start}/{name}" if name else start


def address(call: Call, index: int) -> str:
    """The socket address at this argument, whose length is the next one."""
    raw = memory(call.thread, call.args[index], min(call.args[index + 1], 128))
    family = int.from_bytes(raw[:2], "little")
    port = int.from_bytes(raw[2:4], "big")
    if family == socket.AF_INET:
        return f"{socket.inet_ntop(family, raw[4:8])}:{port}"
    if family == socket.AF_INET6:
        return f"[{socket.inet_ntop(family, raw[8:24])}]:{port}"
    return os.fsdecode(raw[2:].lstrip(b"\0").partition(b"\0")[0])
