"""This node's IPv4 addresses."""

import json
from typing import TypedDict

from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run


class Address(TypedDict):
    interface: str
    address: str
    prefix: int


def survey(layout: Layout) -> list[Address]:
    links = json.loads(run(["ip", "-json", "-4", "address"]).stdout)
    return [
        Address(interface=link["ifname"], address=entry["local"], prefix=entry["prefixlen"])
        for link in links
        for entry in link.get("addr_info", ())
    ]
