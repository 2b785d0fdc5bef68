"""The process in which ansible-core reads an inventory, forked from one that has done its imports.

Ansible reads its settings as it is imported, so only a run that has none gets a fork. Any other starts anew.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

_PACKAGE = "sparkfleet.site.ansible"
_CONFIGS = ("ansible.cfg", "~/.ansible.cfg")


def start():
    """Call it before gevent is imported. Returns the socket for `install`."""
    if _has_settings(os.environ):
        return None
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():
        ours.close()
        _fork_for_each_request(theirs)
    theirs.close()
    return ours


def install(server):
    """Has this process's `Reader` ask the server for its process."""

    def popen(command, env, stderr, **pipes):
        if _has_settings(env):
            return subprocess.Popen(command, env=env, stderr=stderr, **pipes)
        return _Fork(server, command[command.index(f"{_PACKAGE}.dump") :], env, stderr)

    if server:
        import_module(_PACKAGE).subprocess = SimpleNamespace(Popen=popen, PIPE=subprocess.PIPE)


def _has_settings(env):
    # sparkfleet reads this variable itself.
    names = set(env) - {"ANSIBLE_INVENTORY"}
    if any(name.startswith("ANSIBLE_") for name in names):
        return True
    return any(Path(name).expanduser().exists() for name in _CONFIGS)


class _Fork:
    """As much of `subprocess.Popen` as a `Reader` uses."""

    def __init__(self, server, argv, env, stderr):
        (questions, stdin), (stdout, answers), (status, report) = os.pipe(), os.pipe(), os.pipe()
        request = json.dumps([argv, os.getcwd(), env]).encode()
        socket.send_fds(server, [request], [questions, answers, stderr.fileno(), report])
        for descriptor in (questions, answers, report):
            os.close(descriptor)
        self.stdin = os.fdopen(stdin, "wb")
        self.stdout = os.fdopen(stdout, "rb")
        self._status = status

    def wait(self):
        return int(os.read(self._status, 16) or 0)

    def communicate(self):
        self.stdin.close()
        self.wait()


def _fork_for_each_request(server):
    # The parent's streams must close when it ends.
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    os.environ["LC_ALL"] = "C.UTF-8"
    gc.disable()
    for name in ("hosts", "questions", "dump"):
        import_module(f"{_PACKAGE}.{name}")
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (received := socket.recv_fds(server, 1 << 17, 4))[0]:
        request, descriptors, *_ = received
        if not os.fork():
            _read_and_report(*json.loads(request), descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    sys.exit()


def _read_and_report(argv, cwd, env, descriptors):
    *streams, report = descriptors
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if reader := os.fork():
        os.write(report, b"%d" % os.waitstatus_to_exitcode(os.waitpid(reader, 0)[1]))
        os._exit(0)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = argv
    import_module(f"{_PACKAGE}.dump").main()
