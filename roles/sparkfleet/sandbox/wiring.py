"""How the hosts are cabled: plain data, from which the network is made."""

from collections.abc import Callable
from dataclasses import dataclass

CONTROLLER_ADDRESS = "10.77.0.1"
MANAGEMENT = "management"


@dataclass(frozen=True)
class Interface:
    name: str
    segment: str  # Interfaces on one segment are joined by a bridge of that name.
    address: str | None  # With its prefix length; None leaves addressing to the host.
    mtu: int = 9000


# From a host's number (1 and up) and the count of hosts to that host's fabric interfaces.
Fabric = Callable[[int, int], list[Interface]]


def management(number: int) -> Interface:
    return Interface("eth0", MANAGEMENT, f"10.77.0.{10 + number}/24", mtu=1500)


def switch(number: int, hosts: int) -> list[Interface]:
    return [Interface("fabric0", "fabric", f"10.78.0.{10 + number}/24")]


def ring(number: int, hosts: int) -> list[Interface]:
    """fabric0 leads to the next host and fabric1 to the one before. Each cable has its own subnet."""
    if hosts == 1:
        return []
    cables = (number, number - 1 or hosts)
    return [
        Interface(f"fabric{port}", f"cable{cable}", f"10.78.{cable}.{10 + number}/24")
        for port, cable in enumerate(cables)
    ]
