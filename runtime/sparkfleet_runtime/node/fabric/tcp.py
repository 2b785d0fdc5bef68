"""Trying TCP between nodes. A host's firewall commonly answers pings, and drops all connections but SSH's."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from sparkfleet_runtime.node.fabric.probes import Ping
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run

Firewall = Literal["ufw", "firewalld", "nftables", "iptables"]

_SECONDS = 4  # A lost first packet is sent again after one second, and after three.
_listeners: dict[int, socket.socket] = {}


def listen(layout: Layout) -> int:
    """Opens any free port, as ranks do, and returns it. The kernel completes connections; none is read."""
    listener = socket.create_server(("", 0), backlog=128)
    port: int = listener.getsockname()[1]
    _listeners[port] = listener
    return port


def close(layout: Layout, port: int) -> None:
    _listeners.pop(port).close()


def connect(layout: Layout, targets: list[Ping], ports: list[int]) -> list[str | None]:
    """Tries all at once. Returns None for each that worked, and else the address that it came from."""
    with ThreadPoolExecutor(len(targets) or 1) as pool:
        return list(pool.map(_blocked_source, targets, ports))


def firewall(layout: Layout) -> Firewall | None:
    """Names the tool that filters this host's traffic. The first two write rules for the last two."""
    if "Status: active" in run(["ufw", "status"], check=False).stdout:
        return "ufw"
    if not run(["firewall-cmd", "--state"], check=False).returncode:
        return "firewalld"
    # Docker and Tailscale have rules too, which drop nothing here.
    if re.search("DROP|REJECT", run(["iptables", "-S", "INPUT"], check=False).stdout):
        return "iptables"
    for table in run(["nft", "list", "chains"], check=False).stdout.split("table ")[1:]:
        # nft also lists the chains of iptables, whose names are in capitals.
        if "hook input" in table and "chain INPUT" not in table and not table.startswith("inet sparkfleet "):
            return "nftables"
    return None


def _blocked_source(target: Ping, port: int) -> str | None:
    source = target["source"] or _source_towards(target["address"])
    try:
        socket.create_connection((target["address"], port), _SECONDS, (source, 0)).close()
    except OSError:
        return source
    return None


def _source_towards(address: str) -> str:
    """Connecting a UDP socket chooses a route, and sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])
