"""Ethernet broadcasts, which need no addresses."""

import select
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

_EVERYONE = b"\xff" * 6
_REPEAT_SECONDS = 0.1


def exchange(payloads: Mapping[str, list[bytes]], ethertype: int, seconds: float) -> set[tuple[str, bytes]]:
    """Broadcasts each port's payloads again and again. Returns those that arrived, each with its port."""
    arrived = set()
    with ExitStack() as stack:
        taps = {}
        for port in payloads:
            tap = stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM))
            tap.bind((port, ethertype))
            taps[tap] = port

        deadline = time.monotonic() + seconds
        due = 0.0
        while (now := time.monotonic()) < deadline:
            if now > due:
                due = now + _REPEAT_SECONDS
                for tap, port in taps.items():
                    _broadcast(tap, port, ethertype, payloads[port])
            readable, _, _ = select.select(list(taps), [], [], _REPEAT_SECONDS)
            for tap in readable:
                with suppress(OSError):  # Its link has gone down.
                    arrived.add((taps[tap], tap.recv(256)))
    return arrived


def _broadcast(tap: socket.socket, port: str, ethertype: int, payloads: list[bytes]) -> None:
    with suppress(OSError):  # Its link has gone down.
        for payload in payloads:
            tap.sendto(payload, (port, ethertype, 0, 0, _EVERYONE))
