"""The process that confines one job on Linux, answers its held system calls, and ends all that it started.

It reads the job from standard input and writes the ending to standard output, both as JSON.
"""

import array  # noqa: F401  # send_fds imports it, by which time no file can be opened
import json
import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from typing import NoReturn

from sparkfleet.patches.confinement import caller, landlock, libc, seccomp, syscalls
from sparkfleet.patches.confinement.broker import Broker
from sparkfleet.patches.confinement.job import Ending, Job, Unavailable

_MACHINES = ("x86_64", "aarch64")
_LARGEST_FILE = 4 << 30
_CANNOT_RUN = 127


def main() -> None:
    request = json.loads(sys.stdin.readline())
    try:
        answer = asdict(_supervise(Job(**request["job"]), request["abi"]))
    except Unavailable as error:
        answer = {"unavailable": str(error)}
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), json.dumps(answer).encode())


def _supervise(job: Job, abi: int) -> Ending:
    if os.uname().machine not in _MACHINES:
        raise Unavailable(f"sparkfleet knows no confinement for {os.uname().machine}")
    broker = Broker(job)
    rules = syscalls.for_program(broker.calls)
    # Where Yama is on, a process may read the memory of its descendants only.
    libc.adopt_orphans()
    ours, theirs = socket.socketpair()
    child = os.fork()
    if child == 0:
        ours.close()
        _become_program(job, abi, rules, theirs)
    theirs.close()
    broker.group = child
    try:
        listener = _take_listener(child, ours)
        in_time = _serve(child, listener, broker, job.time_limit)
    finally:
        status = _end_all(child)
    return Ending(status if in_time else None, broker.refused)


def _become_program(job: Job, abi: int, rules: seccomp.Filter, channel: socket.socket) -> NoReturn:
    try:
        _prepare_process(job)
        libc.drop_privileges()
        landlock.restrict(job, abi)
        rules.load()
        socket.send_fds(channel, [b"confined"], [rules.listener()])
        os.close(rules.listener())
        syscalls.after_handover().load()
        if channel.recv(1):
            os.execve(job.command[0], job.command, job.env)
    except (OSError, ValueError, Unavailable) as error:
        # Before the handover the supervisor reads this. After it, it is the program's output.
        os.write(2, f"{error}\n".encode())
        channel.send(str(error).encode())
    finally:
        os._exit(_CANNOT_RUN)


def _prepare_process(job: Job) -> None:
    os.setsid()
    libc.signal_at_parents_death(signal.SIGKILL)
    os.chdir(job.cwd)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(job.output, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    # A core dump goes to a collector outside.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):
        # This fails only where the limit is lower already.
        resource.setrlimit(resource.RLIMIT_FSIZE, (_LARGEST_FILE, _LARGEST_FILE))


def _take_listener(child: int, channel: socket.socket) -> int:
    """The program starts only once it is known that its calls can be read."""
    message, descriptors, _, _ = socket.recv_fds(channel, 1024, 1)
    if not descriptors:
        raise Unavailable(message.decode() or "the kernel ended the process that set it up")
    try:
        # The child is a fork, so it has None at the same address.
        caller.memory(child, id(None), 1)
        os.close(libc.pidfd_open(child))
    except OSError as error:
        raise Unavailable(f"a process may not watch its own child here ({error.strerror})") from None
    channel.send(b"!")
    return descriptors[0]


def _serve(child: int, listener: int, broker: Broker, time_limit: float) -> bool:
    """Whether the program ended within its time, and while its result was still wanted."""
    deadline = time.monotonic() + time_limit
    ended = libc.pidfd_open(child)
    sources = select.poll()
    for descriptor in (ended, listener, sys.stdin.fileno()):
        sources.register(descriptor, select.POLLIN)
    while (left := deadline - time.monotonic()) > 0:
        events = dict(sources.poll(min(left, 60) * 1000))
        if ended in events:
            return True
        if sys.stdin.fileno() in events:
            return False
        if events.get(listener, 0) & select.POLLIN and (call := seccomp.receive(listener)):
            seccomp.respond(listener, call, broker.answer(call))
    return False


def _end_all(child: int) -> int:
    """The program's exit status. Nothing that it started is left to change its files."""
    with suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    _, status = os.waitpid(child, 0)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return os.waitstatus_to_exitcode(status)
