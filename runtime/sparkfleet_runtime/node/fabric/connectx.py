"""The ConnectX ports. Each QSFP socket is two of them, twins, on different PCIe links."""

from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.fabric.addresses import Interface, bare

PCI = Path("/sys/bus/pci/devices")
_MELLANOX = "0x15b3"


class Port(Interface):
    socket: str  # "p0" or "p1"
    speed: int | None  # Mb/s
    rdma: str | None  # its RDMA device
    roce: bool  # whether that is active, with a RoCE v2 GID for one of the port's addresses


def ports(interfaces: list[Interface]) -> list[Port]:
    """In the order of their PCI addresses. Names differ from one system to the next, and play no part."""
    by_name = {interface["name"]: interface for interface in interfaces}
    return [
        _port(device, net, by_name[net.name])
        for device in sorted(PCI.glob("*"))
        if _read(device / "vendor") == _MELLANOX and not (device / "physfn").exists()
        for net in sorted(device.glob("net/*"))
        if net.name in by_name
    ]


def _port(device: Path, net: Path, interface: Interface) -> Port:
    speed, rdma = _read(net / "speed"), min(device.glob("infiniband/*"), default=None)
    own = set(map(bare, interface["addresses"]))
    active = rdma and own and _read(rdma / "ports/1/state").endswith(" ACTIVE")
    return Port(
        **interface,
        socket=_read(net / "phys_port_name") or f"p{device.name[-1]}",
        speed=int(speed) if speed.isdigit() else None,
        rdma=rdma.name if rdma else None,
        roce=bool(rdma and active and not own.isdisjoint(_roce_addresses(rdma / "ports/1"))),
    )


def _roce_addresses(port: Path) -> Iterator[str]:
    """Their index is usually 3, and moves after link events. An unused slot cannot be read."""
    for index in range(256):
        if _read(port / f"gid_attrs/types/{index}") == "RoCE v2":
            with suppress(ValueError):
                yield str(IPv6Address(_read(port / f"gids/{index}")).ipv4_mapped)


def _read(path: Path) -> str:
    return (files.read(path) or "").strip()
