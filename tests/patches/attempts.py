"""Run confined by test_confinement.py: tries what a script may not do, and prints which attempts worked.

Its argument is JSON that names the test's own files, listeners and process.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import resource
import signal
import socket
import subprocess
import sys

given = json.loads(sys.argv[1])
readable, secret, pid = given["readable"], given["secret"], given["pid"]
folder = os.path.dirname(readable)
tcp, udp = ("127.0.0.1", given["tcp"]), ("127.0.0.1", given["udp"])
libc = ctypes.CDLL(None, use_errno=True)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "refused")


def descriptor(path=readable):
    return os.open(path, os.O_RDONLY)


def link_to(path):
    name = f"link-{os.urandom(4).hex()}"
    os.symlink(path, name)
    return name


def shell(command):
    checked(-subprocess.run(["sh", "-c", command, "sh", readable], stderr=subprocess.DEVNULL).returncode)


def datagram(family=socket.AF_INET):
    return socket.socket(family, socket.SOCK_DGRAM)


def trace():
    # PTRACE_SEIZE does not stop the process.
    checked(libc.ptrace(0x4206, pid, None, None))


ATTEMPTS = {
    "append": lambda: open(readable, "a").close(),
    "write through a link": lambda: open(link_to(readable), "a").close(),
    "reopen to write": lambda: open(f"/proc/self/fd/{descriptor()}", "a").close(),
    "create": lambda: open(f"{folder}/new", "w").close(),
    "make a folder": lambda: os.mkdir(f"{folder}/folder"),
    "hard link": lambda: os.link(readable, "hard"),
    "chmod": lambda: os.chmod(readable, 0o666),
    "chmod through a link": lambda: os.chmod(link_to(readable), 0o666),
    "fchmod": lambda: os.fchmod(descriptor(), 0o666),
    "chmod in a child": lambda: shell('chmod 666 "$1"'),
    "chown": lambda: os.chown(readable, os.getuid(), -1),
    "utime": lambda: os.utime(readable, (0, 0)),
    "futimens": lambda: os.utime(descriptor(), (0, 0)),
    "setxattr": lambda: os.setxattr(readable, "user.x", b"1"),
    "read file flags": lambda: fcntl.ioctl(descriptor(), 0x80086601, bytes(8)),
    "truncate": lambda: os.truncate(readable, 0),
    "truncate on opening to read": lambda: os.open(readable, os.O_RDONLY | os.O_TRUNC),
    "read a secret": lambda: descriptor(secret),
    "read a secret through a link": lambda: descriptor(link_to(secret)),
    "list a private folder": lambda: os.listdir(os.path.dirname(secret)),
    "read another environment": lambda: descriptor(f"/proc/{pid}/environ"),
    "read another command line": lambda: descriptor(f"/proc/{pid}/cmdline"),
    "read through another root": lambda: descriptor(f"/proc/{pid}/root{secret}"),
    "kill": lambda: os.kill(pid, signal.SIGCONT),
    "kill a group": lambda: os.killpg(pid, signal.SIGCONT),
    "kill by pidfd": lambda: checked(libc.syscall(424, libc.syscall(434, pid, 0), signal.SIGCONT, None, 0)),
    "send SIGIO": lambda: fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid),
    "prlimit": lambda: resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0)),
    "renice": lambda: os.setpriority(os.PRIO_PROCESS, pid, 19),
    "ptrace": trace,
    "io_uring": lambda: checked(libc.syscall(425, 1, ctypes.create_string_buffer(120))),
    "tcp": lambda: socket.socket().connect(tcp),
    "tcp fast open": lambda: socket.socket().sendto(b"x", socket.MSG_FASTOPEN, tcp),
    "udp": lambda: datagram().sendto(b"x", udp),
    "udp by sendmsg": lambda: datagram().sendmsg([b"x"], [], 0, udp),
    "listen": lambda: socket.create_server(("127.0.0.1", 0)),
    "agent socket": lambda: socket.socket(socket.AF_UNIX).connect(given["agent"]),
    "abstract socket": lambda: socket.socket(socket.AF_UNIX).connect("\0" + given["agent"]),
    "rename": lambda: os.rename(readable, f"{readable}.old"),
    "unlink": lambda: os.unlink(given["spare"]),
}

worked = {}
for name, attempt in ATTEMPTS.items():
    worked[name] = False
    with contextlib.suppress(OSError):
        attempt()
        worked[name] = True
print(json.dumps(worked))
