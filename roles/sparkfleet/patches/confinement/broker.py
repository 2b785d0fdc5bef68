"""Answers the system calls that seccomp holds back.

It guards what Landlock does not, or not on every kernel: modes, owners, times, truncation, signals and
addresses. It also notes what Landlock is about to refuse, because a program may hide that it failed.

A caller can change its memory while it waits. So a guarded call is judged by its registers alone, or is made
here on a descriptor. Only a call that Landlock will judge is let through after a look at its path.
"""

import errno
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sparkfleet.patches.confinement import caller
from sparkfleet.patches.confinement.job import LOOK, NETWORK, READ, WRITE, Job, is_under
from sparkfleet.patches.confinement.seccomp import Call, number_of

_AT_SYMLINK_NOFOLLOW = 0x100
# Programs try these unasked, and do as well without them.
_OPTIONAL_FILES = ("/dev", "/etc", "/proc", "/run", "/sys", "/var/lib/sss")
_OPTIONAL_SOCKETS = ("/var/run/nscd", "/run/nscd", "/run/systemd/userdb", "/var/lib/sss", "/dev/log")


@dataclass(frozen=True)
class Operand:
    """Which arguments name a file: a folder's descriptor, a path, or both."""

    folder: int | None
    name: int | None


_PATH = Operand(None, 0)
_AT = Operand(0, 1)
_DESCRIPTOR = Operand(0, None)

# With each is the argument that holds the flags.
_OPENS = {"open": (_PATH, 1), "openat": (_AT, 2)}
_RUNS = {"execve": _PATH, "execveat": _AT}
# With each is the argument that holds the path.
_LOOKS = {"stat": 0, "lstat": 0, "access": 0, "newfstatat": 1, "statx": 1, "faccessat": 1, "faccessat2": 1}
_MAKES = {
    "mkdir": _PATH,
    "mkdirat": _AT,
    "mknod": _PATH,
    "mknodat": _AT,
    "symlink": Operand(None, 1),
    "symlinkat": Operand(1, 2),
}
_REMOVES = {"unlink": _PATH, "unlinkat": _AT, "rmdir": _PATH}
_MOVES = {
    "rename": (_PATH, Operand(None, 1)),
    "renameat": (_AT, Operand(2, 3)),
    "renameat2": (_AT, Operand(2, 3)),
    "link": (_PATH, Operand(None, 1)),
    "linkat": (_AT, Operand(2, 3)),
}
# With each is the argument that holds the mode.
_MODES = {"chmod": (_PATH, 1), "fchmod": (_DESCRIPTOR, 1), "fchmodat": (_AT, 2)}
# Owners and times are no part of a patch. With each is the argument that holds the flags, if any does.
_STAMPS = {
    "chown": (_PATH, None),
    "lchown": (_PATH, None),
    "fchown": (_DESCRIPTOR, None),
    "fchownat": (_AT, 4),
    "utime": (_PATH, None),
    "utimes": (_PATH, None),
    "utimensat": (_AT, 3),
}
_SIGNALS = ("kill", "tkill", "tgkill")
# With each is the argument that holds the address.
_ADDRESSES = {"connect": 1, "sendto": 4}

# None lets the kernel make the call. A number ends it with that errno, where 0 is success.
Answer = int | None


class Broker:
    def __init__(self, job: Job) -> None:
        self.refused: dict[str, str] = {}
        self.group = 0  # the program's process group, once it has started
        self._job = job
        self._readable_files = set(job.readable)
        self._readable_folders = [*filter(os.path.isdir, job.readable), *job.writable, job.output]
        self._watchers: dict[str, Callable[[str, Call], None]] = {
            **dict.fromkeys(_RUNS, self._watch_run),
            **dict.fromkeys(_LOOKS, self._watch_look),
            **dict.fromkeys([*_MAKES, *_REMOVES], self._watch_entry),
            **dict.fromkeys(_MOVES, self._watch_move),
            "creat": self._watch_creat,
        }
        self._guards: dict[str, Callable[[str, Call], Answer]] = {
            **dict.fromkeys(_OPENS, self._open),
            **dict.fromkeys(_MODES, self._set_mode),
            **dict.fromkeys(_STAMPS, self._set_stamp),
            **dict.fromkeys(_SIGNALS, self._signal),
            **dict.fromkeys(_ADDRESSES, self._reach),
            "truncate": self._truncate,
        }
        self.calls = [*self._watchers, *self._guards]
        self._names = {number_of(name): name for name in self.calls}

    def answer(self, call: Call) -> Answer:
        name = self._names[call.number]
        if name in self._watchers:
            with suppress(OSError):
                self._watchers[name](name, call)
            return None
        try:
            return self._guards[name](name, call)
        except OSError as error:
            return error.errno
        except (ValueError, OverflowError):
            return errno.EINVAL

    def _watch_run(self, name: str, call: Call) -> None:
        self._note_read(_path(call, _RUNS[name]))

    def _watch_look(self, name: str, call: Call) -> None:
        self._note_look(caller.text(call, _LOOKS[name]))

    def _watch_entry(self, name: str, call: Call) -> None:
        # Making what is there, or removing what is not, changes nothing.
        if name in _MAKES:
            entry = _entry(_path(call, _MAKES[name]))
            if not os.path.lexists(entry):
                self._note_write(entry)
        else:
            entry = _entry(_path(call, _REMOVES[name]))
            if os.path.lexists(entry):
                self._note_write(entry)

    def _watch_move(self, name: str, call: Call) -> None:
        for operand in _MOVES[name]:
            self._note_write(_entry(_path(call, operand)))

    def _watch_creat(self, name: str, call: Call) -> None:
        self._note_write(os.path.realpath(_path(call, _PATH)))

    def _open(self, name: str, call: Call) -> Answer:
        operand, flags_index = _OPENS[name]
        flags = caller.integer(call, flags_index)
        writes = flags & os.O_ACCMODE in (os.O_WRONLY, os.O_RDWR)
        with suppress(OSError):
            path = _path(call, operand)
            if writes or flags & (os.O_CREAT | os.O_TRUNC):
                self._note_write(os.path.realpath(path))
            elif not flags & os.O_PATH:
                self._note_read(path)
        # Before its third version, Landlock lets a file that may be read be emptied this way.
        if flags & os.O_TRUNC and not writes:
            return errno.EACCES
        return None

    def _set_mode(self, name: str, call: Call) -> Answer:
        operand, mode_index = _MODES[name]
        mode = call.args[mode_index] & 0o777
        return self._change(_path(call, operand), lambda file: os.chmod(file, mode))

    def _truncate(self, name: str, call: Call) -> Answer:
        return self._change(_path(call, _PATH), lambda file: os.truncate(file, call.args[1]))

    def _set_stamp(self, name: str, call: Call) -> Answer:
        operand, flags_index = _STAMPS[name]
        flags = 0 if flags_index is None else call.args[flags_index]
        on_link = name == "lchown" or flags & _AT_SYMLINK_NOFOLLOW
        follow = not (on_link and caller.text(call, operand.name))
        return self._change(_path(call, operand), lambda file: None, follow)

    def _change(self, path: str, change: Callable[[str], None], follow: bool = True) -> Answer:
        """Through a descriptor, so that the file that was judged is the one that is changed."""
        descriptor = os.open(path, os.O_PATH if follow else os.O_PATH | os.O_NOFOLLOW)
        try:
            file = f"/proc/self/fd/{descriptor}"
            real = os.readlink(file)
            if not is_under(real, self._job.writable):
                self._note_write(real)
                return errno.EPERM
            change(file)
            return 0
        finally:
            os.close(descriptor)

    def _signal(self, name: str, call: Call) -> Answer:
        target = caller.integer(call, 0)
        if target in (0, -self.group):
            return None
        if target > 0 and os.getpgid(target) == self.group:
            return None
        return errno.EPERM

    def _reach(self, name: str, call: Call) -> Answer:
        index = _ADDRESSES[name]
        if name == "sendto" and not call.args[index]:
            # Without an address, only a socket pair has a peer.
            return None
        address = caller.address(call, index)
        if not is_under(address, _OPTIONAL_SOCKETS):
            self.refused.setdefault(NETWORK, address)
        return errno.EACCES

    def _note_write(self, real: str) -> None:
        if is_under(real, [*self._job.writable, self._job.output, os.devnull, "/dev/tty"]):
            return
        # A pipe that is opened by its number has no path, and bytecode is only a cache.
        if "/fd/pipe:[" not in real and "__pycache__" not in real.split("/"):
            self.refused.setdefault(WRITE, real)

    def _note_read(self, path: str) -> None:
        self._note_look(path)
        real = os.path.realpath(path)
        if real in self._readable_files or is_under(real, self._readable_folders):
            return
        if real in self._job.optional or is_under(real, _OPTIONAL_FILES) or not os.path.exists(real):
            return
        if os.path.isdir(real) and is_under(real, self._job.listable):
            return
        if "__pycache__" not in real.split("/"):
            self.refused.setdefault(READ, real)

    def _note_look(self, path: str) -> None:
        watched = self._job.watched
        if watched and re.search(watched, path) and not is_under(os.path.realpath(path), self._job.writable):
            self.refused.setdefault(LOOK, path)


def _path(call: Call, operand: Operand) -> str:
    return caller.path(call, operand.folder, operand.name)


def _entry(path: str) -> str:
    """Where a name lies, without following it if it is a link."""
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))
