"""This node's network interfaces and routes."""

import json
import socket
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node.process import run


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


def is_own(address: str) -> bool:
    with suppress(OSError), socket.socket() as probe:
        probe.bind((address, 0))
        return True
    return False


def bare(address: str) -> str:
    return address.partition("/")[0]
