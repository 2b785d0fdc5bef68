"""This node's network interfaces and routes."""

import hashlib
import json
import socket
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run

MACHINE_ID = Path("/etc/machine-id")
# Other programs take their loopback addresses from 127.0.0.0/16.
_LONE_PREFIX = "127.83."


class Interface(TypedDict):
    name: str
    mac: str
    mtu: int
    up: bool  # if not, whether it has a carrier is unknown
    carrier: bool
    wireless: bool
    master: str | None  # the bond or bridge that it is part of
    addresses: list[str]  # IPv4, with their prefix lengths
    addresses6: list[str]


def interfaces() -> list[Interface]:
    return [
        Interface(
            name=link["ifname"],
            mac=link.get("address", ""),
            mtu=link["mtu"],
            up="UP" in link["flags"],
            carrier="LOWER_UP" in link["flags"],
            wireless=Path("/sys/class/net", link["ifname"], "phy80211").exists(),
            master=link.get("master"),
            addresses=[f"{a['local']}/{a['prefixlen']}" for a in link["addr_info"] if a["family"] == "inet"],
            addresses6=[a["local"] for a in link["addr_info"] if a["family"] == "inet6"],
        )
        for link in json.loads(run(["ip", "-json", "address"]).stdout)
    ]


def routes() -> list[list[str]]:
    """Lists each route as its destination, which may be "default", and its interface."""
    listed = json.loads(run(["ip", "-json", "-4", "route"]).stdout or "[]")
    found = []
    for route in listed:
        for hop in route.get("nexthops", [route]):
            if "dev" in hop:
                found.append([route["dst"], hop["dev"]])
    return found


def lone_address(layout: Layout) -> str:
    """Returns the address of a rank that has no peers. It needs no cable, no Wi-Fi and no lease."""
    return _lone_address()


def _lone_address() -> str:
    """Each machine has another, so that no host takes a launch that it was handed for its own."""
    machine_id = (files.read(MACHINE_ID) or "").strip()
    digest = hashlib.sha256(f"sparkfleet {machine_id}".encode()).digest()
    return f"{_LONE_PREFIX}{digest[0]}.{digest[1]}"


def is_own(address: str) -> bool:
    if address.startswith(_LONE_PREFIX):
        # Linux would let any host bind it.
        return address == _lone_address()
    with suppress(OSError), socket.socket() as probe:
        probe.bind((address, 0))
        return True
    return False


def bare(address: str) -> str:
    return address.partition("/")[0]
