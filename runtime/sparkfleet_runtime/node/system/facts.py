"""What every role may know about a node."""

import os
import pwd
import re
import shutil
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files, state
from sparkfleet_runtime.node.fabric import addresses, connectx
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.system import lan


class Facts(TypedDict):
    machine: str
    hostname: str
    kernel: str
    boot_id: str
    login_user: str
    login_home: str
    memory_total: int
    memory_available: int
    disk_free: int
    disk_total: int
    # Where SSH reaches the node on its local network, by IPv4, even if this run came another way.
    ssh_address: str | None
    entry_address: str | None  # that this run came to: it may be IPv6, a tunnel's or loopback
    rendezvous_addresses: list[str]  # of all ranks, in the last launch


def gather(layout: Layout, ssh_connection: str) -> Facts:
    system, memory = os.uname(), meminfo()
    login = pwd.getpwuid(int(os.environ.get("SUDO_UID", os.getuid())))
    disk = shutil.disk_usage(next(path for path in (layout.root, *layout.root.parents) if path.exists()))
    entry = _entry_address(ssh_connection)
    return {
        "machine": system.machine,
        "hostname": system.nodename,
        "kernel": system.release,
        "boot_id": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        "login_user": login.pw_name,
        "login_home": login.pw_dir,
        "memory_total": memory["MemTotal"],
        "memory_available": memory["MemAvailable"],
        "disk_free": disk.free,
        "disk_total": disk.total,
        "ssh_address": _lan_address(entry),
        "entry_address": entry,
        "rendezvous_addresses": _rendezvous_addresses(layout),
    }


def _entry_address(ssh_connection: str) -> str | None:
    """A local connection has none. A link-local address ends with % and its interface."""
    words = ssh_connection.split()
    return words[2].partition("%")[0] if len(words) == 4 else None


def _lan_address(entry: str | None) -> str | None:
    interfaces = addresses.interfaces()
    default_routes = [name for destination, name in addresses.routes() if destination == "default"]
    fabric = [port["name"] for port in connectx.ports(interfaces)]
    return lan.address(entry, interfaces, default_routes, fabric)


def _rendezvous_addresses(layout: Layout) -> list[str]:
    try:
        record = state.read(layout)
    except (SparkfleetError, OSError):
        return []  # The role that needs the record says what is wrong with it.
    launch = record["current"] or record["trial"]
    return launch["addresses"] if launch else []


def meminfo() -> dict[str, int]:
    """Returns the sizes in /proc/meminfo, in bytes."""
    lines = re.findall(r"^(\S+):\s*(\d+) kB", files.read("/proc/meminfo") or "", re.MULTILINE)
    return {name: int(size) * 1024 for name, size in lines}
