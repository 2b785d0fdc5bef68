"""Runs in a sandbox host, and shows it the /sys and /proc of a Spark. All values are made up.

`boot` takes the kernel, its flags and the driver from the host's disk, as a real boot would. `follow` keeps
the GID tables in step with the addresses. Every mount is the host's own, over plain files in its /run.
"""

import json
import os
import shutil
import subprocess
import sys
from ipaddress import IPv6Address
from pathlib import Path

STAGE = Path("/run/spark")
LEAVES = STAGE / "leaves-the-bus"  # With this file, the card is gone while it has no cable.
WATCHDOG = STAGE / "platform/devices/sbsa-gwdt.0"
BLACKLIST = Path("/usr/lib/modprobe.d/blacklist_linux-generic.conf")
PORTS = {
    "enp1s0f0np0": ("0000:01:00.0", "rocep1s0f0"),
    "enp1s0f1np1": ("0000:01:00.1", "rocep1s0f1"),
    "enP2p1s0f0np0": ("0002:01:00.0", "roceP2p1s0f0"),
    "enP2p1s0f1np1": ("0002:01:00.1", "roceP2p1s0f1"),
}
MOUNTS = {
    "pci": "/sys/bus/pci",
    "platform": "/sys/bus/platform",
    "driver": "/proc/driver",
    "vm": "/proc/sys/vm",
    "cmdline": "/proc/cmdline",
    "meminfo": "/proc/meminfo",
    "osrelease": "/proc/sys/kernel/osrelease",
}


def put(path, text):
    # A file that is being rewritten reads as empty for a moment, which one in /sys never does.
    if path.exists() and path.read_text() == f"{text}\n":
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def write_port(devices, name, *, addresses=(), active=True, speed=200000, gid_index=3, rdma=None):
    address, usual = PORTS[name]
    device = devices / address
    put(device / "vendor", "0x15b3")
    put(device / "class", "0x020000")
    put(device / "net" / name / "phys_port_name", f"p{address[-1]}")
    put(device / "net" / name / "speed", speed if active else -1)
    port = device / "infiniband" / (rdma or usual) / "ports/1"
    put(port / "state", "4: ACTIVE" if active else "1: DOWN")
    mapped = f"::ffff:{addresses[0]}" if addresses else "::"
    for index, gid in ((0, "fe80::1"), (gid_index - 1, mapped)):
        for offset, kind in enumerate(("IB/RoCE v1", "RoCE v2")):
            put(port / f"gids/{index + offset}", IPv6Address(gid).exploded)
            put(port / f"gid_attrs/types/{index + offset}", kind)


def write_gpu(devices):
    for name, value in {"vendor": "0x10de", "device": "0x2e12", "class": "0x030000"}.items():
        put(devices / "000f:01:00.0" / name, value)


def refresh():
    links = json.loads(subprocess.check_output(["ip", "-json", "address"]))
    if all("NO-CARRIER" in link["flags"] for link in links if link["ifname"] in PORTS) and LEAVES.exists():
        for address, _ in PORTS.values():
            shutil.rmtree(STAGE / "pci/devices" / address, ignore_errors=True)
        return
    for link in links:
        if link["ifname"] in PORTS:
            addresses = [entry["local"] for entry in link["addr_info"] if entry["family"] == "inet"]
            index = 3 if link["ifname"].islower() else 5
            active = "LOWER_UP" in link["flags"]
            speed = 100000 if (STAGE / f"slow-{link['ifname']}").exists() else 200000
            devices = STAGE / "pci/devices"
            write_port(
                devices, link["ifname"], addresses=addresses, active=active, speed=speed, gid_index=index
            )


def slow_down(name):
    """Leaves a mark, since any event on a link has `follow` write its speed anew."""
    (STAGE / f"slow-{name}").touch()
    refresh()


def boot():
    kernel = max(path.name.removeprefix("vmlinuz-") for path in Path("/boot").glob("vmlinuz-*"))
    flags = Path("/boot/grub/flags").read_text().strip()
    miscounted = kernel.startswith("7.0.0-1019") and "kho=off" not in flags
    memory = {"MemTotal": 127600000, "MemAvailable": 123000000, "CmaTotal": 0, "CmaFree": 900000 * miscounted}
    put(STAGE / "osrelease", kernel)
    put(STAGE / "cmdline", f"BOOT_IMAGE=/boot/vmlinuz-{kernel} ro {flags}")
    put(STAGE / "meminfo", "\n".join(f"{name}: {size:12} kB" for name, size in memory.items()))
    put(STAGE / "vm/compaction_proactiveness", 20)
    (STAGE / "driver").mkdir(exist_ok=True)
    if (module := Path("/usr/lib/modules", kernel, "nvidia.ko")).exists():
        version = module.read_text().strip()
        put(
            STAGE / "driver/nvidia/version",
            f"NVRM version: NVIDIA UNIX Open Kernel Module for aarch64  {version}  Release Build",
        )
    write_gpu(STAGE / "pci/devices")
    WATCHDOG.mkdir(parents=True, exist_ok=True)
    if not BLACKLIST.exists():
        (WATCHDOG / "driver").mkdir(exist_ok=True)
    refresh()
    for name, target in MOUNTS.items():
        if not os.path.samefile(STAGE / name, target):
            subprocess.run(["mount", "--bind", STAGE / name, target], check=True)
    if not Path("/etc/dgx-release").exists():
        # Plain Ubuntu leaves off what nothing configures.
        for name in PORTS:
            subprocess.run(["ip", "link", "set", name, "down"], check=True)


def follow():
    with subprocess.Popen(["ip", "-oneline", "monitor", "address", "link"], stdout=subprocess.PIPE) as events:
        refresh()
        while os.read(events.stdout.fileno(), 1 << 16):
            refresh()


if __name__ == "__main__":
    {"boot": boot, "follow": follow, "slow-down": slow_down}[sys.argv[1]](*sys.argv[2:])
