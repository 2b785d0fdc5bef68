"""Who answers for an address."""

import socket
import struct
from collections.abc import Iterable
from pathlib import Path

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.fabric import addresses, frames
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run

SYSCTLS = Path("/etc/sysctl.d/90-sparkfleet-fabric.conf")
_RULES = "net/ipv4/conf/{0}/arp_ignore = 1\nnet/ipv4/conf/{0}/arp_announce = 2\n"

_ETHERTYPE = 0x0806
# The header, and then the MAC and IPv4 address of the sender and of the target.
_PACKET = struct.Struct("!8s6s4s6s4s")
_REQUEST = struct.pack("!HHBBH", 1, 0x0800, 6, 4, 1)
_REPLY = struct.pack("!HHBBH", 1, 0x0800, 6, 4, 2)
_ASK_SECONDS = 0.5


def render(names: Iterable[str]) -> str:
    return "".join(map(_RULES.format, names))


def restrict(layout: Layout, names: list[str]) -> None:
    """Twins share a wire, and Linux lets either answer for the other. RDMA then goes to the wrong one."""
    files.write(SYSCTLS, render(names))
    run(["sysctl", "--quiet", f"--load={SYSCTLS}"])


def forget(layout: Layout, names: list[str]) -> None:
    for name in names:
        run(["ip", "-4", "neighbour", "flush", "dev", name], check=False)


def who_has(layout: Layout, questions: dict[str, list[str]]) -> dict[str, list[str]]:
    """Asks on each port for its addresses, and returns the MACs that answered for each.

    The sender's address is 0.0.0.0, so the port needs none and no cache learns from it (RFC 5227).
    """
    macs = {interface["name"]: interface["mac"] for interface in addresses.interfaces()}
    requests = {}
    for port, asked in questions.items():
        mac = bytes.fromhex(macs[port].replace(":", ""))
        requests[port] = [_PACKET.pack(_REQUEST, mac, b"", b"", socket.inet_aton(one)) for one in asked]

    holders: dict[str, list[str]] = {}
    for port, frame in frames.exchange(requests, _ETHERTYPE, _ASK_SECONDS):
        if not frame.startswith(_REPLY) or len(frame) < _PACKET.size:
            continue
        _, sender_mac, sender_address, _, _ = _PACKET.unpack_from(frame)
        address = socket.inet_ntoa(sender_address)
        if address in questions[port]:
            holders.setdefault(address, []).append(sender_mac.hex(":"))
    return holders
