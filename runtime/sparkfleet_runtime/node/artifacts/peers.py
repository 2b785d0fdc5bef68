"""Node to node, by rsync's own protocol: SSH would encrypt far more slowly than the fabric carries.

Nothing rests on the link being safe from tampering, since the hashes come from the controller. The password
lasts one run and opens one read-only folder. The agent owns the sockets, so they close when it ends.
"""

import select
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.artifacts import pool
from sparkfleet_runtime.node.fabric.addresses import is_own
from sparkfleet_runtime.node.layout import RUN, Layout
from sparkfleet_runtime.node.process import SYSTEM_PATH

_LEASE = 120  # seconds without a word from the controller after which we stop listening
_STALL = 15  # seconds without a byte after which a link counts as cut
_MOST_CLIENTS = 64
_CONFIG = f"""\
reverse lookup = no
log file = /dev/null
[pool]
path = pool
use chroot = no
uid = nobody
gid = 65534
read only = yes
list = no
timeout = {4 * _STALL}
auth users = peer
secrets file = secret
"""


class _Server(threading.Thread):
    """Starts an rsync daemon for each connection, as inetd would."""

    def __init__(self, folder: Path, sockets: list[socket.socket]) -> None:
        super().__init__(daemon=True)
        self.folder, self.sockets = folder, sockets
        self.expires = time.monotonic() + _LEASE
        self.daemons: list[subprocess.Popen[bytes]] = []

    def run(self) -> None:
        try:
            while time.monotonic() < self.expires:
                for listener in select.select(self.sockets, [], [], 0.05)[0]:
                    self._answer(listener)
        finally:
            for listener in self.sockets:
                listener.close()
            for daemon in self.daemons:
                daemon.kill()
                daemon.wait()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _answer(self, listener: socket.socket) -> None:
        self.daemons = [daemon for daemon in self.daemons if daemon.poll() is None]
        with suppress(OSError), listener.accept()[0] as client:
            if len(self.daemons) < _MOST_CLIENTS:
                argv = ["rsync", "--daemon", "--config=config"]
                self.daemons.append(
                    subprocess.Popen(
                        argv,
                        stdin=client.fileno(),
                        stdout=client.fileno(),
                        stderr=subprocess.DEVNULL,
                        cwd=self.folder,
                    )
                )


_servers: list[_Server] = []


def serve(layout: Layout, addresses: list[str], port: int, password: str) -> dict[str, int]:
    """Offers the pool's verified files. Returns the port on each address where it could listen."""
    if not shutil.which("rsync"):
        raise SparkfleetError("rsync is not installed. Run deploys/provision.py.")
    with pool.writing():
        RUN.mkdir(exist_ok=True)
        folder = RUN / "transfer"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        # Relative names: rsync's configuration has no way to quote a path.
        (folder / "pool").symlink_to(pool.Pool(layout).verified)
        (folder / "config").write_text(_CONFIG)
        (folder / "secret").touch(0o600)
        (folder / "secret").write_text(f"peer:{password}\n")
    sockets = {address: listener for address in addresses if (listener := _listen(address, port))}
    _servers.append(_Server(folder, list(sockets.values())))
    _servers[-1].start()
    return {address: listener.getsockname()[1] for address, listener in sockets.items()}


def own_addresses(layout: Layout, addresses: list[str]) -> list[str]:
    """Returns those of the addresses that this node has."""
    return list(filter(is_own, addresses))


def heartbeat(layout: Layout) -> pool.Status:
    for server in _servers:
        server.expires = time.monotonic() + _LEASE
    return pool.status(layout)


def close(layout: Layout) -> None:
    while _servers:
        server = _servers.pop()
        server.expires = 0
        server.join()


def pull(layout: Layout, address: str, port: int, password: str, wanted: dict[str, int]) -> pool.Receipt:
    """Fetches files from a peer, continuing any that are partly here, and verifies them."""
    here = pool.Pool(layout)
    before = here.received()
    host = f"[{address}]" if ":" in address else address
    options = ["--append", "--no-motd", f"--timeout={4 * _STALL}", "--contimeout=5"]
    sources = [f"rsync://peer@{host}:{port}/pool/{digest}" for digest in wanted]
    # Not `process.run`: its temporary files would lose the very message that the disk is full.
    with subprocess.Popen(
        ["rsync", *options, *sources, f"{here.partial}/"],
        env={"PATH": SYSTEM_PATH, "LC_ALL": "C", "RSYNC_PASSWORD": password},
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
    ) as rsync:
        error = _await(rsync, lambda: sum(size for key, size in here.received().items() if key in wanted))
    with pool.writing():
        return here.settle(wanted, before, error)


def _await(rsync: subprocess.Popen[str], received: Callable[[], int]) -> str | None:
    """The error, if any. rsync's own --timeout takes its keep-alives for traffic, even into a cut cable."""
    most, deadline = received(), time.monotonic() + _STALL
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return pool.complaint(rsync.communicate(timeout=1)[1], rsync.returncode)
        if (now := received()) > most:
            most, deadline = now, time.monotonic() + _STALL
    rsync.terminate()
    rsync.communicate()  # until its child, which writes the file, has gone too
    return f"no data for {_STALL} s"


def _listen(address: str, port: int) -> socket.socket | None:
    try:
        return socket.create_server(
            (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        )
    except OSError:
        return None
