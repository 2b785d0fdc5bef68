"""One long-lived command on a host, over which the agent is called."""

import itertools
import socket
from collections.abc import Callable
from contextlib import suppress
from importlib.util import MAGIC_NUMBER
from typing import Any

import gevent
from gevent.event import AsyncResult, Event
from gevent.lock import Semaphore

from sparkfleet.remote.bundle import bundle, compiled_bundle
from sparkfleet.ssh.child import Child
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import wire

SILENT_SECONDS = 30
_PROMPT = "[sparkfleet-sudo]"
_CONNECTION = "sparkfleet-connection "
# Collecting garbage less often shortens the imports.
# The login shell reads the command first. tcsh and fish quote as sh does only if the quoted text has
# no line break, no single quote, no backslash and no exclamation mark.
_BOOT = "; ".join(
    [
        "import gc, os, sys",
        "gc.set_threshold(50000)",
        "sys.version_info >= (3, 11) or "
        'sys.exit("/usr/bin/python3 is older than 3.11. Use DGX OS 7, Ubuntu 24.04 or Debian 12")',
        "from importlib.util import MAGIC_NUMBER",
        f'print(MAGIC_NUMBER.hex(), "{wire.READY.decode().strip()}", flush=True)',
        'code = os.memfd_create("sparkfleet")',
        "os.write(code, sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))",
        'sys.path.insert(0, "/proc/self/fd/%d" % code)',
        "from sparkfleet_runtime.node.agent import serve",
        "serve()",
    ]
)
_SCRIPT = "; ".join(
    [
        f'echo "{_CONNECTION}$SSH_CONNECTION"',
        # Our own sudo, because pyinfra's puts the password on a command line.
        f'[ "$(id -u)" = 0 ] || set -- sudo -S -p "{_PROMPT}" "$@"',
        'exec "$@"',
    ]
)
# -X utf8 names files alike in whatever locale the login has.
AGENT = ["sh", "-c", _SCRIPT, "sh", "/usr/bin/python3", "-I", "-S", "-B", "-Xutf8", "-c", _BOOT]


class Unreachable(SparkfleetError):
    """The connection ended, or never began."""


class Channel:
    """`command` starts `AGENT` on the host. `hang_up` ends the whole connection, if the host falls silent."""

    def __init__(
        self,
        command: list[str],
        password: str | None,
        progress: Callable[[str], None],
        hang_up: Callable[[], None],
    ) -> None:
        self._progress = progress
        self._hang_up = hang_up
        self._ids = itertools.count()
        self._pending: dict[int, AsyncResult[dict[str, Any]]] = {}
        self._sending = Semaphore()
        self._silent_beats, self._started = 0, False
        self._ended: str | None = None
        self._errors, self._errors_read = "", Event()
        self._pieces: list[bytes] = []
        self.ssh_connection = ""
        self._process = Child(command, own_group=True)
        gevent.spawn(self._read_errors, password)
        gevent.spawn(self._watch)
        self._start_agent()
        gevent.spawn(self._read_answers)

    def call(self, **call: object) -> Any:
        number = next(self._ids)
        answer = self._pending[number] = AsyncResult()
        # Apart from the caller, whom a send into a dead link would hold for good.
        gevent.spawn(self._send, wire.encode({"id": number, **call}))
        reply = (None if self._ended else answer.get()) or {}
        del self._pending[number]
        if "error" in reply:
            raise SparkfleetError(reply["error"])
        if "result" not in reply:
            raise Unreachable(
                f"{self._ended}. Deploy again once it is back: the next run takes up from here."
            )
        return reply["result"]

    def _start_agent(self) -> None:
        # A login shell or sudo may print first, and need not end its line.
        while not (line := self._line()).endswith(wire.READY):
            if not line:
                self._errors_read.wait(2)
                cause = self._ended or self._errors.replace(_PROMPT, "").strip() or "no message"
                self._end(cause)
                raise Unreachable(f"could not run /usr/bin/python3 as root: {cause.rstrip('.')}.")
            _, ours, connection = line.decode(errors="replace").rpartition(_CONNECTION)
            if ours:
                self.ssh_connection = connection.strip()
        # The version does not tell, since a beta's bytecode may differ from that of the release.
        reads_our_bytecode = line.endswith(f"{MAGIC_NUMBER.hex()} ".encode() + wire.READY)
        code = compiled_bundle() if reads_our_bytecode else bundle()
        self._send(b"%d\n%b" % (len(code), code))
        self._started = True

    def _line(self) -> bytes:
        """Empty at the end."""
        while not (self._pieces and b"\n" in self._pieces[-1]):
            if not (piece := _receive(self._process.output, 1 << 20)):
                return b""
            self._silent_beats = 0
            self._pieces.append(piece)
        line, _, rest = b"".join(self._pieces).partition(b"\n")
        self._pieces = [rest]
        return line + b"\n"

    def _send(self, data: bytes) -> None:
        with self._sending:
            try:
                self._process.input.sendall(data)
            except OSError:
                self._end("the connection was lost")

    def _read_answers(self) -> None:
        while line := self._line():
            message = wire.decode(line)
            if "progress" in message:
                self._progress(message["progress"])
            elif "id" in message:
                self._pending[message["id"]].set(message)
        self._errors_read.wait(1)
        last_words = self._errors.replace(_PROMPT, "").strip()[-500:]
        self._end(f"the connection was lost ({last_words})" if last_words else "the connection was lost")

    def _read_errors(self, password: str | None) -> None:
        answered = False
        while piece := _receive(self._process.errors, 4096):
            self._errors = (self._errors + piece.decode(errors="replace"))[-4096:]
            if not self._errors.endswith(_PROMPT):
                continue
            if password is None:
                self._end("sudo wants a password. Set ansible_become_password, best in a vault")
            elif answered:
                self._end("sudo refused the password. Check ansible_become_password")
            else:
                answered = True
                self._send(password.encode() + b"\n")
        self._errors_read.set()

    def _watch(self) -> None:
        """Counts beats, not seconds, so that a controller waiting at a prompt does not blame the node."""
        while not self._ended:
            gevent.sleep(wire.BEAT_SECONDS)
            self._silent_beats += 1
            if self._silent_beats * wire.BEAT_SECONDS > SILENT_SECONDS:
                self._end(f"no answer for {SILENT_SECONDS} s")
                self._hang_up()
            elif self._started and not self._sending.locked():
                gevent.spawn(self._send, wire.encode({}))

    def _end(self, reason: str) -> None:
        self._ended = self._ended or reason
        for answer in self._pending.values():
            answer.set({})
        for end in (self._process.input, self._process.output, self._process.errors):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _receive(end: socket.socket, size: int) -> bytes:
    """Empty at the end."""
    try:
        return end.recv(size)
    except OSError:
        return b""
