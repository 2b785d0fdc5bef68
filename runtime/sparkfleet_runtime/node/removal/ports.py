"""Gives the ConnectX ports back, with the netplan files that we set aside. No other interface is touched."""

import os
import re
import tempfile
import time
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.fabric import netplan
from sparkfleet_runtime.node.fabric.addresses import bare
from sparkfleet_runtime.node.fabric.connectx import Port
from sparkfleet_runtime.node.process import progress, run
from sparkfleet_runtime.node.removal import erasing
from sparkfleet_runtime.node.removal.configuration import set_sysctl
from sparkfleet_runtime.node.system import before

_USUAL_MTU = 1500
_SECONDS = 30


class PortsSurvey(TypedDict):
    files: list[str]  # ours
    returning: dict[str, str]  # the own name of each file that comes back, by its present one
    aside: list[str]  # files that cannot, since the user has written others
    leaving: dict[str, list[str]]  # the ports that are brought up anew, with the addresses that we gave them
    by_hand: dict[str, list[str]]  # the addresses that come back to each, from no file
    unknown: list[str]  # those of them of which no record says how they were
    kept: list[str]  # ports whose settings we only wrote down
    reachable_at: list[str]  # all addresses of the ports in `leaving`


def survey(record: before.Record) -> PortsSurvey:
    ports = netplan.present_ports()
    leaving = record["leaving"] | netplan.addresses_in(files.read(netplan.OWN) or "")
    retired = _retired(record, ports)
    returning: dict[str, str] = {}
    # An owner who has deleted our file may have written a new one since.
    if leaving or not netplan.mentioning(ports):
        # The latest of several has the longest name.
        for path, name in sorted(retired.items(), reverse=True):
            if name != str(netplan.KEPT) and not os.path.lexists(name) and name not in returning.values():
                returning[path] = name
    for port in ports:
        # Our file may have dropped a port, which then has no address and still our MTU.
        is_left_over = _was_changed(port, record) and not port["addresses"] and not port["master"]
        if is_left_over or any(netplan.mentions(files.read(path) or "", [port]) for path in returning):
            leaving.setdefault(port["name"], [])

    ours = erasing.with_drafts([netplan.OWN, netplan.KEPT])
    ours += [Path(path) for path, name in retired.items() if name == str(netplan.KEPT)]
    touched = [port for port in ports if port["name"] in leaving]
    known = {name: old for name, old in record["ports"].items() if name in leaving}
    return PortsSurvey(
        files=[str(path) for path in ours],
        returning=returning,
        aside=[path for path in retired if path not in returning and Path(path) not in ours],
        leaving=leaving,
        by_hand={name: old["addresses"] for name, old in known.items() if old["addresses"]},
        unknown=[name for name, addresses in leaving.items() if addresses and name not in known],
        kept=[name for name in netplan.addresses_in(files.read(netplan.KEPT) or "") if name not in leaving],
        reachable_at=[a for port in touched for a in (*map(bare, port["addresses"]), *port["addresses6"])],
    )


def has_work(found: PortsSurvey) -> bool:
    return bool(found["files"] or found["returning"] or found["leaving"])


def check(found: PortsSurvey) -> None:
    """Raises if netplan would refuse the files that are left. Changes nothing."""
    if found["leaving"]:
        with tempfile.TemporaryDirectory() as scratch:
            netplan.generate(Path(scratch), None, found["files"], renamed=found["returning"])


def give_back() -> None:
    found = survey(before.read())
    check(found)
    # Our file, which is about to go, is all that names these.
    with before.changing() as record:
        record["leaving"] = found["leaving"]
    for path in found["files"]:
        os.unlink(path)
    for path, name in found["returning"].items():
        os.rename(path, name)
    if not found["leaving"]:
        return

    ports = [port for port in netplan.present_ports() if port["name"] in found["leaving"]]
    generated = _regenerate(ports, list(found["leaving"]))
    profiles = {port["name"]: _profile(port, generated) for port in ports}
    _reload()
    for port in ports:
        for address in found["leaving"][port["name"]]:
            run(["ip", "address", "delete", address, "dev", port["name"]], check=False)
        _activate(port, profiles[port["name"]])
    _await_addresses({port["name"]: profiles[port["name"]] for port in ports if port["carrier"]})
    for port in ports:
        _restore_link(port["name"], record["ports"].get(port["name"]), profiles[port["name"]])


def _retired(record: before.Record, ports: list[Port]) -> dict[str, str]:
    found = dict(record["netplans"])
    if not record["is_whole"]:
        for path in netplan.OWN.parent.glob(f"*.yaml{netplan.RETIRED}*"):
            name, _, rest = str(path).rpartition(netplan.RETIRED)
            # Without a cable, the ports are not there to be named.
            if not rest.strip("~") and (not ports or netplan.mentions(files.read(path) or "", ports)):
                found[str(path)] = name
    return {path: name for path, name in found.items() if os.path.lexists(path)}


def _was_changed(port: Port, record: before.Record) -> bool:
    old = record["ports"].get(port["name"])
    return old is not None and (old["mtu"], old["up"]) != (port["mtu"], port["up"])


def _regenerate(ports: list[Port], names: list[str]) -> list[str]:
    """Has the manager's files for these ports be what a boot would make them, and returns their texts."""
    with tempfile.TemporaryDirectory() as scratch:
        made = netplan.generate(Path(scratch), None, [])
        for pattern in netplan.GENERATED:
            for path in Path("/").glob(pattern):
                is_ours = any(path.stem.endswith(f"netplan-{name}") for name in names)
                if is_ours and str(path.relative_to("/")) not in made:
                    path.unlink()
        wanted = {name: text for name, text in made.items() if netplan.mentions(text, ports)}
        for name, text in wanted.items():
            files.write(Path("/", name), text, 0o600)
            netplan.copy_access(Path(scratch, name).stat(), Path("/", name))
    return list(wanted.values())


def _profile(port: Port, generated: list[str]) -> str:
    return next((text for text in generated if netplan.mentions(text, [port])), "")


def _reload() -> None:
    """The user's files may be for another manager than ours was. Neither is started for this."""
    for unit, command in (
        ("NetworkManager", ["nmcli", "connection", "reload"]),
        ("systemd-networkd", ["networkctl", "reload"]),
    ):
        if not run(["systemctl", "is-active", "--quiet", unit], check=False).returncode:
            run(command)


def _activate(port: Port, profile: str) -> None:
    """It does not wait, since a port may have no cable, or no DHCP server."""
    if name := re.search(r"^id=(.*)", profile, re.MULTILINE):
        run(["nmcli", "--wait=0", "connection", "up", "id", name[1]], check=False)
    elif profile:
        run(["networkctl", "reconfigure", port["name"]], check=False)


def _await_addresses(profiles: dict[str, str]) -> None:
    static = re.compile(r"^(?:Address|address\d+)=([\d.]+/\d+)", re.MULTILINE)
    wanted = {name: static.findall(profile) for name, profile in profiles.items()}
    deadline = time.monotonic() + _SECONDS
    while (missing := netplan.lacking(wanted)) and time.monotonic() < deadline:
        time.sleep(0.2)
    for name, address in missing:
        progress(f"{name} has not taken {address}, which its file gives it. Run `sudo netplan apply` there.")


def _restore_link(name: str, old: before.PortBefore | None, profile: str) -> None:
    """What no manager sets back."""
    if not re.search(r"^(MTUBytes|mtu)=", profile, re.MULTILINE):
        run(["ip", "link", "set", "dev", name, "mtu", str(old["mtu"] if old else _USUAL_MTU)])
    if not old:
        return
    for address in old["addresses"]:
        run(["ip", "address", "replace", address, "dev", name])
    if profile:
        return
    if not old["up"]:
        run(["ip", "link", "set", "dev", name, "down"])
    for path, value in old["ipv6"].items():
        set_sysctl(path, value)
