"""Addresses that were set with `ip`, and so are gone after a reboot."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.fabric.addresses import bare
from sparkfleet_runtime.node.fabric.connectx import Port
from sparkfleet_runtime.node.process import run

ETC = Path("/etc")
_READ_AT_BOOT = (
    "netplan/*.yaml",
    "NetworkManager/system-connections/*",
    "NetworkManager/dispatcher.d/*",
    "systemd/network/*.network",
    "systemd/network/*.d/*.conf",
    "systemd/system/*.service",
    "network/interfaces",
    "network/interfaces.d/*",
    "rc.local",
)


def addresses(ports: Sequence[Port]) -> list[str]:
    """Returns those of the ports' addresses that are not leased or link-local, and that no file names."""
    held = [address for port in ports for address in port["addresses"]]
    if not held:
        return []
    named = _named_in_files()
    unnamed = [address for address in held if bare(address) not in named]
    if not unnamed:
        return []
    static = _static()
    return [address for address in unnamed if bare(address) in static]


def _named_in_files() -> set[str]:
    found = set()
    for pattern in _READ_AT_BOOT:
        for path in ETC.glob(pattern):
            text = re.sub(r"#.*", "", files.read(path) or "")
            found.update(re.findall(r"\d+\.\d+\.\d+\.\d+", text))
    return found


def _static() -> set[str]:
    found = set()
    for link in json.loads(run(["ip", "-json", "-4", "address"]).stdout):
        for entry in link["addr_info"]:
            if entry["scope"] == "global" and not entry.get("dynamic"):
                found.add(entry["local"])
    return found
