"""Runs in a sandbox host, in the place of firmware.py's made-up Spark, and shows it a recorded one.

Under the name nvidia-smi or nvcc, it gives that program's recorded answers.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from ipaddress import IPv6Address
from pathlib import Path

sys.path.insert(0, "/usr/local/lib")
from firmware import MOUNTS, STAGE, put

HOST = json.loads(Path("/etc/recorded-spark.json").read_text())
HARDWARE = HOST["hardware"]
PORTS = {port["name"]: port for port in HOST["fabric"]["ports"]}
TIMED_OUT = 124


def boot():
    put(STAGE / "osrelease", HARDWARE["kernel"])
    put(STAGE / "cmdline", HARDWARE["kernel_flags"])
    put(STAGE / "meminfo", "\n".join(f"{name}: {size >> 10} kB" for name, size in HARDWARE["memory"].items()))
    put(STAGE / "vm/compaction_proactiveness", 20)
    for folder in ("driver", "pci/devices", "platform/devices"):
        (STAGE / folder).mkdir(parents=True, exist_ok=True)
    if HARDWARE["driver_module"]:
        put(STAGE / "driver/nvidia/version", HARDWARE["driver_module"])
    if watchdog := HARDWARE["watchdog"]:
        device = STAGE / "platform/devices/sbsa-gwdt.0"
        (device / "driver" if watchdog["driver"] else device).mkdir(parents=True, exist_ok=True)
    refresh()
    for name, target in MOUNTS.items():
        subprocess.run(["mount", "--bind", STAGE / name, target], check=True)


def follow():
    with subprocess.Popen(["ip", "-oneline", "monitor", "address", "link"], stdout=subprocess.PIPE) as events:
        refresh()
        while os.read(events.stdout.fileno(), 1 << 16):
            refresh()


def refresh():
    links = {link["ifname"]: link for link in json.loads(subprocess.check_output(["ip", "-json", "address"]))}
    for device in HARDWARE["pci"]:
        folder = STAGE / "pci/devices" / device["address"]
        folder.mkdir(exist_ok=True)
        for name, value in device["attributes"].items():
            put(folder / name, value)
        if device["is_virtual"]:
            put(folder / "physfn", "")
        for net in device["nets"]:
            put(folder / "net" / net["name"] / "phys_port_name", net["socket"])
            put(folder / "net" / net["name"] / "speed", net["speed"])
        own = [links[net["name"]] for net in device["nets"] if net["name"] in PORTS]
        for rdma in device["rdma"]:
            write_rdma(folder / "infiniband" / rdma["name"], after_changes(rdma, own[0]) if own else rdma)


def after_changes(rdma, link):
    """As recorded, until a deploy gives the port other addresses."""
    addresses = [entry["local"] for entry in link["addr_info"] if entry["family"] == "inet"]
    if not addresses or addresses == [one.partition("/")[0] for one in PORTS[link["ifname"]]["addresses"]]:
        return rdma
    gids = [{"index": 3, "kind": "RoCE v2", "gid": f"::ffff:{addresses[0]}"}]
    return rdma | {"state": "4: ACTIVE" if "LOWER_UP" in link["flags"] else "1: DOWN", "gids": gids}


def write_rdma(folder, rdma):
    put(folder / "fw_ver", rdma["firmware"])
    put(folder / "ports/1/state", rdma["state"])
    for gid in rdma["gids"]:
        put(folder / f"ports/1/gids/{gid['index']}", IPv6Address(gid["gid"]).packed.hex(":", 2))
        put(folder / f"ports/1/gid_attrs/types/{gid['index']}", gid["kind"])


def settle():
    """What is done once, after the first boot: the packages, and the ports' other addresses and state."""
    listing = subprocess.check_output(["dpkg-query", "--show", "--showformat=${Package} "], text=True)
    with open("/var/lib/dpkg/status", "a") as status:
        for name, version in HARDWARE["packages"].items():
            if name not in listing.split() and name not in ("network-manager", "nftables"):
                wish = "hold" if name in HARDWARE["held"] else "install"
                fields = f"Package: {name}\nStatus: {wish} ok installed\nVersion: {version}\n"
                status.write(f"\n{fields}Architecture: all\nMaintainer: none\nDescription: Recorded\n")
                Path(f"/var/lib/dpkg/info/{name}.list").touch()
    for name, port in PORTS.items():
        for address in port["addresses"][1:]:
            subprocess.run(["ip", "address", "add", address, "dev", name], check=True)
        if not port["up"]:
            subprocess.run(["ip", "link", "set", "dev", name, "down"], check=True)
    for metric, route in enumerate(HOST["fabric"]["routes"], start=100):
        # The sandbox has one network for all that is not the fabric. A port that is off takes no route.
        device = route["dev"] if route["dev"] in PORTS else "eth0"
        subprocess.run(["ip", "route", "add", route["to"], "dev", device, "metric", str(metric)], check=False)
    if HARDWARE["reboot_for"]:
        Path("/run/sparkfleet").mkdir(exist_ok=True)
        Path("/run/sparkfleet/reboot-for").write_text(HARDWARE["reboot_for"])
    shutil.copytree("/etc/recorded-netplan", "/etc/netplan", dirs_exist_ok=True)


def answer(recorded):
    if recorded["status"] == TIMED_OUT:
        time.sleep(3600)
    if recorded["text"]:
        print(recorded["text"])
    sys.exit(recorded["status"])


if __name__ == "__main__":
    program = Path(sys.argv[0]).name
    if program == "nvcc":
        answer(HARDWARE["nvcc"])
    elif program == "nvidia-smi":
        answer(HARDWARE["nvidia_smi"].get(sys.argv[1], {"status": 2, "text": "That was not recorded."}))
    else:
        {"boot": boot, "follow": follow, "settle": settle}[sys.argv[1]]()
