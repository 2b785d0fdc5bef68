"""Who listens on this node's TCP ports."""

import re

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run


def taken(layout: Layout, ports: list[int]) -> list[tuple[int, str]]:
    """Those that a program other than ours holds, with its name."""
    found = {}
    for line in run(["ss", "-Hltnp"], check=False).stdout.splitlines():
        port = int(line.split()[3].rpartition(":")[2])
        owner = re.search(r'\("([^"]*)",pid=(\d+)', line)
        ours = owner and re.search(r"/sparkfleet-\w+\.service", files.read(f"/proc/{owner[2]}/cgroup") or "")
        if port in ports and not ours:
            found[port] = f"{owner[1]} (pid {owner[2]})" if owner else "another program"
    return list(found.items())
