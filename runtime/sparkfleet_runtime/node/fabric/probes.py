"""Trying the cables."""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypedDict

from sparkfleet_runtime.node.fabric import frames
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run

MTU = 9000
_IP_AND_ICMP_HEADERS = 28
_ETHERTYPE = 0x88B5  # which IEEE 802 sets aside for local experiments

Echo = Literal["ok", "small", "none"]  # "small": only small packets come back


class Ping(TypedDict):
    source: str | None  # With an address to send from, the ping tries the fabric, and so is jumbo.
    address: str


class Sender(TypedDict):
    rank: int
    socket: str


def ping(layout: Layout, pings: list[Ping]) -> list[Echo]:
    """Sends all pings at once, and returns what came back for each."""
    with ThreadPoolExecutor(len(pings) or 1) as pool:
        return list(pool.map(lambda one: _echo(one["source"], one["address"]), pings))


def neighbours(
    layout: Layout, sockets: dict[str, str], token: str, rank: int, seconds: float
) -> dict[str, list[Sender]]:
    """Whom each socket hears while all nodes call this. `sockets` has each port's, and needs no addresses."""
    prefix = f"sparkfleet {token} ".encode()
    # The last blank sets the name apart from a short frame's padding.
    greetings = {port: [prefix + f"{rank} {socket} ".encode()] for port, socket in sockets.items()}

    heard: dict[str, list[Sender]] = {socket: [] for socket in sockets.values()}
    for port, frame in sorted(frames.exchange(greetings, _ETHERTYPE, seconds)):
        if not frame.startswith(prefix):
            continue
        words = frame.removeprefix(prefix).split(b" ")
        sender = Sender(rank=int(words[0]), socket=words[1].decode())
        if sender["rank"] != rank and sender not in heard[sockets[port]]:
            heard[sockets[port]].append(sender)
    return heard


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
