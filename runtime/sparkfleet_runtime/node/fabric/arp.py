"""Twins share a wire, and Linux lets either answer for the other. RDMA then goes to the wrong one."""

from collections.abc import Iterable
from pathlib import Path

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run

SYSCTLS = Path("/etc/sysctl.d/90-sparkfleet-fabric.conf")
_RULES = "net/ipv4/conf/{0}/arp_ignore = 1\nnet/ipv4/conf/{0}/arp_announce = 2\n"


def render(names: Iterable[str]) -> str:
    return "".join(map(_RULES.format, names))


def restrict(layout: Layout, names: list[str]) -> None:
    files.write(SYSCTLS, render(names))
    run(["sysctl", "--quiet", f"--load={SYSCTLS}"])


def forget(layout: Layout, names: list[str]) -> None:
    for name in names:
        run(["ip", "-4", "neighbour", "flush", "dev", name], check=False)
