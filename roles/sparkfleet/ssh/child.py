"""Starts a program without a fork.

gevent's `subprocess` forks the controller, which costs more than `ssh` takes to start, three times a host.
"""

import os
import signal
import socket
from collections.abc import Mapping
from typing import Any

import gevent
from gevent import os as cooperative_os
from gevent import socket as cooperative


class Child:
    """`input`, `output` and `errors` lead to its standard streams.

    They are sockets, because shutting one down wakes whoever waits on it, which closing a pipe does not.
    """

    def __init__(
        self, command: list[str], env: Mapping[str, str] = os.environ, own_group: bool = False
    ) -> None:
        """In a process group of its own, it gets no signal from the terminal.

        A session of its own cannot be had from a Python that was built for old systems, as conda's are.
        """
        self.input, their_input = _socket_pair()
        self.output, their_output = _socket_pair()
        self.errors, their_errors = _socket_pair()
        group: dict[str, Any] = {"setpgroup": 0} if own_group else {}
        # Before the child can end, or its end would go unnoticed.
        gevent.get_hub().loop.install_sigchld()
        with their_input, their_output, their_errors:
            self._pid = cooperative_os.posix_spawnp(
                command[0],
                command,
                env,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, their_input.fileno(), 0),
                    (os.POSIX_SPAWN_DUP2, their_output.fileno(), 1),
                    (os.POSIX_SPAWN_DUP2, their_errors.fileno(), 2),
                ],
                # Python ignores this signal, and a child would inherit that.
                setsigdef=[signal.SIGPIPE],
                **group,
            )

    def finish(self) -> tuple[int, str, str]:
        """Gives it no input, and returns its exit status, output and errors."""
        self.input.close()
        errors = gevent.spawn(_read_all, self.errors)
        output = _read_all(self.output)
        return self.wait(), output, errors.get()

    def wait(self) -> int:
        _, status = cooperative_os.waitpid(self._pid, 0)
        return os.waitstatus_to_exitcode(status)


def _read_all(end: socket.socket) -> str:
    with end, end.makefile("r", errors="replace") as stream:
        return stream.read()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """Our end, and the child's."""
    ours, theirs = cooperative.socketpair()
    os.set_blocking(theirs.fileno(), True)
    return ours, theirs
