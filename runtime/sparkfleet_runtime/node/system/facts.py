"""What every role may know about a node."""

import os
import pwd
import re
import shutil
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import Layout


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
    ssh_address: str | None


def gather(layout: Layout, ssh_connection: str) -> Facts:
    system, memory = os.uname(), meminfo()
    login = pwd.getpwuid(int(os.environ.get("SUDO_UID", os.getuid())))
    disk = shutil.disk_usage(next(path for path in (layout.root, *layout.root.parents) if path.exists()))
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
        "ssh_address": ssh_connection.split()[2] if ssh_connection else None,
    }


def meminfo() -> dict[str, int]:
    """In bytes."""
    lines = re.findall(r"^(\S+):\s*(\d+) kB", files.read("/proc/meminfo") or "", re.MULTILINE)
    return {name: int(size) * 1024 for name, size in lines}
