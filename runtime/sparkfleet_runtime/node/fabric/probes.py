"""Trying the cables."""

import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Literal, TypedDict

from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run

MTU = 9000
_IP_AND_ICMP_HEADERS = 28
_ETHERTYPE = 0x88B5  # which IEEE 802 sets aside for local experiments
_EVERYONE = b"\xff" * 6

Echo = Literal["ok", "small", "none"]  # "small": only small packets come back


class Ping(TypedDict):
    source: str | None  # With an address to send from, the ping tries the fabric, and so is jumbo.
    address: str


def ping(layout: Layout, pings: list[Ping]) -> list[Echo]:
    """Sends all pings at once, and returns what came back for each."""
    with ThreadPoolExecutor(len(pings) or 1) as pool:
        return list(pool.map(lambda one: _echo(one["source"], one["address"]), pings))


def neighbours(
    layout: Layout, names: list[str], token: str, rank: int, seconds: float
) -> dict[str, list[int]]:
    """The ranks that each port hears while all nodes call this. It needs no addresses."""
    prefix = f"sparkfleet {token} ".encode()
    heard: dict[str, set[int]] = {name: set() for name in names}
    with ExitStack() as stack:
        taps = {stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)): n for n in names}
        for tap, name in taps.items():
            tap.bind((name, _ETHERTYPE))
        deadline, due = time.monotonic() + seconds, 0.0
        while (now := time.monotonic()) < deadline:
            if now > due:
                due = now + 0.1
                for tap, name in taps.items():
                    with suppress(OSError):
                        tap.sendto(prefix + bytes([rank]), (name, _ETHERTYPE, 0, 0, _EVERYONE))
            for tap in select.select(list(taps), [], [], 0.1)[0]:
                with suppress(OSError):
                    if (frame := tap.recv(256)).startswith(prefix):
                        heard[taps[tap]].update(frame[len(prefix) :][:1])
    return {name: sorted(ranks - {rank}) for name, ranks in heard.items()}


def _echo(source: str | None, address: str) -> Echo:
    def answers(*options: str) -> bool:
        through = ["-I", source] if source else []
        once = ["-n", "-q", "-c1", "-i0.3", "-w2"]  # until one reply, for two seconds
        return not run(["ping", *once, *through, *options, address], timeout=10, check=False).returncode

    if not source:
        return "ok" if answers() else "none"
    jumbo = ("-Mdo", f"-s{MTU - _IP_AND_ICMP_HEADERS}")
    if answers(*jumbo):
        return "ok"
    if not answers():
        return "none"
    # Once more: the link may have come up between the two.
    return "ok" if answers(*jumbo) else "small"
