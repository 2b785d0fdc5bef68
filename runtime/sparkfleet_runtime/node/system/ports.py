"""Who listens on this node's TCP ports."""

import re
from typing import TypedDict

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run


class Listener(TypedDict):
    port: int
    owner: str  # the program, in words


def taken(layout: Layout, ports: list[int]) -> list[Listener]:
    """Those of the ports that a program other than ours listens on."""
    found = {}
    for line in run(["ss", "-Hltnp"], check=False).stdout.splitlines():
        port = int(line.split()[3].rpartition(":")[2])
        owner = re.search(r'\("([^"]*)",pid=(\d+)', line)
        if port in ports and not (owner and is_ours(owner[2])):
            found[port] = f"{owner[1]} (pid {owner[2]})" if owner else "another program"
    return [Listener(port=port, owner=program) for port, program in found.items()]


def is_ours(pid: str) -> bool:
    """Whether the process belongs to one of our units."""
    return bool(re.search(r"/sparkfleet-[\w@-]+\.service", files.read(f"/proc/{pid}/cgroup") or ""))
