"""The sandbox's network: a hub namespace with one bridge per segment, and a namespace per host."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from sparkfleet.sandbox.machine import sudo
from sparkfleet.sandbox.wiring import CONTROLLER_ADDRESS, MANAGEMENT, Interface

NAMESPACES = Path("/run/netns")


def port(host: str, index: int) -> str:
    """The hub's end of the cable to a host's interface."""
    return f"{host}p{index}"


def create(hub: str, hosts: Mapping[str, Sequence[Interface]]) -> None:
    _batch([f"netns add {name}" for name in (hub, *(f"{hub}.{host}" for host in hosts))])
    commands = ["link set lo up"]
    for segment in sorted({interface.segment for interfaces in hosts.values() for interface in interfaces}):
        commands += [f"link add {segment} type bridge", *_raise_without_address(segment)]
    commands.append(f"address add {CONTROLLER_ADDRESS}/24 dev {MANAGEMENT}")
    for host, interfaces in hosts.items():
        for index, interface in enumerate(interfaces):
            near = port(host, index)
            commands += [
                f"link add {near} mtu 9000 type veth peer name {interface.name} netns {hub}.{host}",
                f"link set {near} master {interface.segment}",
                *_raise_without_address(near),
            ]
    _batch(commands, "-netns", hub)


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


def _raise_without_address(link: str) -> list[str]:
    # Not even IPv6's link-local one, which would put the controller on the fabric.
    return [f"link set {link} addrgenmode none", f"link set {link} up"]


def _batch(commands: list[str], *options: str) -> None:
    sudo("ip", *options, "-batch", "-", stdin="\n".join(commands) + "\n")
