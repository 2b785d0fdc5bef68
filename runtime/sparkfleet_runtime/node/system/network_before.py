"""Notes how the ConnectX ports are, just before the fabric's role changes them."""

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.fabric import arp, netplan, transient
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.system import before

# The manager changes these for a port without a link-local address, and does not set them back.
_IPV6_SYSCTLS = ("disable_ipv6", "addr_gen_mode", "accept_ra")


def note_arp(layout: Layout, names: list[str]) -> None:
    before.note_sysctls(arp.SYSCTLS, arp.render(names))


def note_ports(layout: Layout, names: list[str], retire: list[str]) -> None:
    """`retire` are the netplan files that are about to be set aside."""
    # A port that our file names already no longer shows how it was.
    ours = netplan.addresses_in(files.read(netplan.OWN) or "")
    kept = netplan.addresses_in(files.read(netplan.KEPT) or "")
    with before.changing() as record:
        for path in retire:
            record["netplans"][netplan.retired_name(path)] = path
        for port in netplan.present_ports():
            name = port["name"]
            if name not in names or name in ours or name in record["ports"]:
                continue
            paths = [f"net/ipv6/conf/{name}/{key}" for key in _IPV6_SYSCTLS]
            values = {path: files.read(before.SYSCTLS / path) for path in paths}
            record["ports"][name] = before.PortBefore(
                up=port["up"],
                mtu=port["mtu"],
                addresses=[*kept.get(name, []), *transient.addresses([port])],
                ipv6={path: value.strip() for path, value in values.items() if value},
            )
