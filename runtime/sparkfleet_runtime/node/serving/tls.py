"""The API's certificate on a node, and how the engine comes by a renewed one."""

import os
import socket
import ssl
import tempfile
import time
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files, state
from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import api, keys
from sparkfleet_runtime.node.serving.client import own_context
from sparkfleet_runtime.node.state import Launch

# vLLM would watch the file's inode, which a renewal replaces, and so miss every renewal but the first.
VARIABLES = {"WATCHFILES_FORCE_POLLING": "1"}
_HANDSHAKE_SECONDS = 2
_RENEWAL_SECONDS = 60


class Held(TypedDict):
    chain: str  # in PEM
    digest: str  # of the key's file


def chain_file(layout: Layout) -> Path:
    return layout.secrets / "tls.crt"


def key_file(layout: Layout) -> Path:
    """It holds the chain too, after the key. So one rename renews both, and they never fail to match."""
    return layout.secrets / "tls.key"


def flags(layout: Layout) -> list[str]:
    both = key_file(layout)
    return [f"--ssl-certfile={both}", f"--ssl-keyfile={both}", "--enable-ssl-refresh"]


def server_context(layout: Layout) -> ssl.SSLContext:
    """With the certificate that the node has just now."""
    return _loaded(key_file(layout))


def digest(chain: str, key: str) -> str:
    return keys.digest(key + chain)


def held(machine: Machine) -> Held | None:
    try:
        chain = machine.disk.read(chain_file(machine.layout)).decode(errors="replace")
        both = machine.disk.read(key_file(machine.layout)).decode(errors="replace")
    except OSError:
        return None
    return Held(chain=chain, digest=keys.digest(both))


def install(machine: Machine, chain: str, key: str) -> None:
    layout = machine.layout
    # A running engine that fails to load a pair may be left with none.
    with tempfile.NamedTemporaryFile("w", dir=layout.secrets, prefix=".tls.") as draft:
        draft.write(key + chain)
        draft.flush()
        try:
            _loaded(Path(draft.name))
        except ssl.SSLError as error:
            raise SparkfleetError(
                f"OpenSSL refuses the certificate ({error.reason}), so it was not installed. "
                "Have another one issued."
            ) from None
    files.write(key_file(layout), key + chain, 0o640, USER, machine.disk)
    files.write(chain_file(layout), chain, 0o640, USER, machine.disk)


def prune(machine: Machine) -> None:
    """The private key stays only while a launch on record needs it, such as the one to roll back to."""
    stored = state.read(machine.layout, machine.disk)
    if not any(launch.get("tls") for launch in state.deployments(stored)):
        machine.disk.remove(key_file(machine.layout))
        machine.disk.remove(chain_file(machine.layout))


def presented(layout: Layout, launch: Launch) -> str | None:
    """The certificate that a new connection gets from the engine, in PEM. None if it gets none."""
    try:
        return _handshake(layout, launch)
    except OSError:
        return None


def await_renewal(layout: Layout, launch: Launch) -> None:
    deadline = time.monotonic() + _RENEWAL_SECONDS
    while not _is_renewed(layout, launch):
        if time.monotonic() > deadline:
            raise SparkfleetError(
                f"The certificate is installed, but after {_RENEWAL_SECONDS} s the engine does not present "
                "it. Run deploys/restart.py."
            )
        # vLLM misses a change that comes while it starts to watch.
        os.utime(key_file(layout))
        time.sleep(0.5)


def _is_renewed(layout: Layout, launch: Launch) -> bool:
    chain = files.read(chain_file(layout)) or ""
    try:
        return chain.startswith(_handshake(layout, launch))
    except ConnectionRefusedError:
        return True  # An engine that is down reads the file when it starts.
    except OSError:
        return False


def _handshake(layout: Layout, launch: Launch) -> str:
    engine = api.server(layout, launch)
    with (
        socket.create_connection((engine.host, engine.port), _HANDSHAKE_SECONDS) as plain,
        own_context().wrap_socket(plain) as connection,
    ):
        return ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True) or b"")


def _loaded(both: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(both)
    return context
