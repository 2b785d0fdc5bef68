"""The sandbox's network: a hub namespace with one bridge per segment, and a namespace per host."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from sparkfleet.sandbox.machine import sudo
from sparkfleet.sandbox.wiring import CONTROLLER_ADDRESS, MANAGEMENT, Interface

NAMESPACES = Path("/run/netns")


def port(host: str, index: int) -> str:
    """The hub's end of the cable to a host's interface."""
    return f"{host}p{index}"


def create(hub: str) -> None:
    _batch([f"netns add {hub}"])
    commands = ["link set lo up", *_new_bridge(MANAGEMENT)]
    commands.append(f"address add {CONTROLLER_ADDRESS}/24 dev {MANAGEMENT}")
    _batch(commands, "-netns", hub)


def connect(hub: str, host: str, interfaces: Sequence[Interface]) -> None:
    """Gives a host its namespace and its cables."""
    _batch([f"netns add {hub}.{host}"])
    commands = []
    for segment in sorted({interface.segment for interface in interfaces} - _links(hub)):
        commands += _new_bridge(segment)
    for index, interface in enumerate(interfaces):
        near = port(host, index)
        far = f"name {interface.name} address {_mac_address(near)} netns {hub}.{host}"
        commands += [
            f"link add {near} mtu 9000 type veth peer {far}",
            f"link set {near} master {interface.segment}",
            *_raise_without_address(near),
        ]
    _batch(commands, "-netns", hub)


def disconnect(hub: str, host: str) -> None:
    """Takes away as much of that as there is."""
    # The kernel removes a namespace's cables only some time after it, and their names may be needed at once.
    if ports := [link for link in _links(hub) if re.fullmatch(rf"{host}p\d+", link)]:
        _batch([f"link delete {link}" for link in ports], "-netns", hub)
    if (NAMESPACES / f"{hub}.{host}").exists():
        _batch([f"netns delete {hub}.{host}"])


def boot_commands(interfaces: Sequence[Interface]) -> str:
    """What `ip -batch` runs in a host's namespace at each boot."""
    commands = ["link set lo up"]
    for interface in interfaces:
        commands += [f"link set {interface.name} down", f"address flush dev {interface.name}"]
        commands.append(f"link set {interface.name} mtu {interface.mtu} up")
        if interface.address:
            commands.append(f"address add {interface.address} dev {interface.name}")
    return "\n".join(commands) + "\n"


def destroy(hub: str) -> None:
    """Bridges and cables go with their namespaces."""
    if names := [path.name for path in (*NAMESPACES.glob(f"{hub}.*"), *NAMESPACES.glob(hub))]:
        _batch([f"netns delete {name}" for name in names])


def _links(hub: str) -> set[str]:
    return {link["ifname"] for link in json.loads(sudo("ip", "-netns", hub, "-json", "link"))}


def _new_bridge(name: str) -> list[str]:
    return [f"link add {name} address {_mac_address(name)} type bridge", *_raise_without_address(name)]


def _mac_address(name: str) -> str:
    """The same each time, so that the neighbours' ARP entries stay true while hosts come and go."""
    return "02:" + hashlib.sha256(name.encode()).digest()[:5].hex(":")


def _raise_without_address(link: str) -> list[str]:
    # Not even IPv6's link-local one, which would put the controller on the fabric.
    return [f"link set {link} addrgenmode none", f"link set {link} up"]


def _batch(commands: list[str], *options: str) -> None:
    sudo("ip", *options, "-batch", "-", stdin="\n".join(commands) + "\n")
