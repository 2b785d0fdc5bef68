"""Configuring the ConnectX ports, and no other interface.

`netplan apply` restarts the network's manager and may drop SSH. So netplan generates in a copy of its
folders, with our file and without, and only the difference takes effect. The next boot generates the same.
"""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.fabric import addresses, connectx
from sparkfleet_runtime.node.fabric.connectx import Port
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run, tail

# Last in order, so that it overrides what an installer wrote for the same ports.
OWN = Path("/etc/netplan/99-sparkfleet.yaml")
KEPT = OWN.with_name("98-sparkfleet-kept.yaml")  # what somebody set with `ip`
RETIRED = ".replaced"
_FOLDERS = ("lib/netplan", "etc/netplan", "run/netplan")
GENERATED = ("run/systemd/network/*.network", "run/NetworkManager/system-connections/*")
_SECONDS, _STRAGGLER_SECONDS = 30, 8


def mentioning(ports: Sequence[Port]) -> dict[str, str]:
    """Other people's files that name a port. The rest may hold Wi-Fi passwords, and stay here."""
    texts = {str(path): files.read(path) or "" for path in sorted(OWN.parent.glob("*.yaml")) if path != OWN}
    return {path: text for path, text in texts.items() if mentions(text, ports)}


def uses_network_manager(names: Sequence[str]) -> bool:
    listing = run(["nmcli", "--terse", "--fields=DEVICE,STATE", "device"], timeout=20, check=False).stdout
    states = dict(line.rpartition(":")[::2] for line in listing.splitlines())
    return any(states.get(name, "unmanaged") != "unmanaged" for name in names)


def raise_links(layout: Layout, names: list[str]) -> None:
    """So that they show whether they have a cable. A 200 Gb/s link takes seconds to train."""
    for name in names:
        run(["ip", "link", "set", "dev", name, "up"])
    deadline = time.monotonic() + _SECONDS
    while time.monotonic() < deadline:
        carriers = [port["carrier"] for port in present_ports()]
        if all(carriers):
            return
        if any(carriers):  # the other socket may have no cable
            deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
        time.sleep(0.5)


def configure(
    layout: Layout, text: str, wanted: dict[str, str], retire: list[str], release: list[str]
) -> None:
    """Writes `text`, and brings up anew only the ports in `wanted`. The files in `retire` are renamed.

    If the addresses do not come up, files and ports are put back as they were.
    """
    with tempfile.TemporaryDirectory() as scratch:
        old, new = Path(scratch, "old"), Path(scratch, "new")
        before, after = generate(old, None, []), generate(new, text, retire)
        changed = [name for name in before | after if before.get(name) != after.get(name)]
        ports = present_ports()
        if strangers := [name for name in changed if not mentions(after.get(name) or before[name], ports)]:
            raise SparkfleetError(
                f"replacing {', '.join(retire) or OWN} would also change {Path(strangers[0]).name}, which is "
                "not the fabric's, so nothing was changed. Take the ConnectX ports out of that file by hand."
            )
        managed = "renderer: NetworkManager" in text
        touched = [port for port in ports if port["name"] in (*wanted, *release)]
        profiles = _active_profiles() if managed else {}
        with ExitStack() as undo:
            undo.callback(_bring_back, touched, profiles, managed)
            _replace(OWN, text, undo)
            for path in retire:
                retired = retired_name(path)
                os.rename(path, retired)
                undo.callback(os.rename, retired, path)
            for name in before.keys() - after.keys():
                _replace(Path("/", name), None, undo)
            for name, generated in after.items():
                if mentions(generated, ports):
                    _replace(Path("/", name), generated, undo)
                    copy_access((new / name).stat(), Path("/", name))
            try:
                _activate(list(wanted), release, managed)
                _await_addresses(wanted)
            except SparkfleetError as error:
                # If a file cannot be put back, that error takes the place of this one.
                undone = "the fabric's new addresses did not come up, so this host's old ones were put back"
                raise SparkfleetError(f"{undone}. {error}") from None
            undo.pop_all()


def keep(layout: Layout, text: str) -> None:
    """Writes the file of what is in effect already, for the next boot."""
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch), text, [], KEPT)
    files.write(KEPT, text, 0o600)


def addresses_in(text: str) -> dict[str, list[str]]:
    """Each port of a file that we wrote, with its addresses. The agent has no YAML parser."""
    stanzas = re.findall(r"^    (\S+):\n((?:      .*\n?)*)", text, re.MULTILINE)
    return {name: re.findall(r"- ([\d.]+/\d+)", stanza) for name, stanza in stanzas}


def retired_name(path: str) -> str:
    return _free_name(path + RETIRED)


def _replace(path: Path, text: str | None, undo: ExitStack) -> None:
    """Writes a file for root alone, or with None deletes it."""
    if path.exists():
        undo.callback(copy_access, path.stat(), path)
        undo.callback(files.write, path, path.read_bytes(), 0o600)
    else:
        undo.callback(path.unlink, missing_ok=True)
    if text is None:
        path.unlink(missing_ok=True)
    else:
        files.write(path, text, 0o600)


def copy_access(model: os.stat_result, path: Path) -> None:
    os.chown(path, model.st_uid, model.st_gid)
    path.chmod(model.st_mode & 0o777)


def _active_profiles() -> dict[str, str]:
    """The UUID of the NetworkManager profile that each interface uses, if any."""
    listing = run(["nmcli", "--terse", "--fields=DEVICE,CON-UUID", "device"]).stdout
    return dict(line.rpartition(":")[::2] for line in listing.splitlines())


def _bring_back(ports: Sequence[Port], profiles: dict[str, str], managed: bool) -> None:
    """Once the files are as they were. No step may stop the next, as the manager has just failed us."""
    run(["nmcli", "connection", "reload"] if managed else ["networkctl", "reload"], check=False)
    for port in ports:
        name = port["name"]
        run(["ip", "-4", "address", "flush", "dev", name], check=False)
        if not managed:
            run(["networkctl", "reconfigure", name], check=False)
        elif profile := profiles.get(name):
            run(["nmcli", f"--wait={_SECONDS}", "connection", "up", "uuid", profile], check=False)
    old = {port["name"]: port["addresses"] for port in ports}
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    while lacking(old) and time.monotonic() < deadline:
        time.sleep(0.2)
    # What the manager has not brought back by now was set by hand.
    for port in ports:
        run(["ip", "link", "set", "dev", port["name"], "mtu", str(port["mtu"])], check=False)
    for name, address in lacking(old):
        run(["ip", "address", "add", address, "dev", name], check=False)


def lacking(wanted: dict[str, list[str]]) -> list[tuple[str, str]]:
    have = {port["name"]: port["addresses"] for port in present_ports()}
    return [
        (name, address) for name in wanted for address in wanted[name] if address not in have.get(name, [])
    ]


def generate(
    root: Path,
    text: str | None,
    without: Sequence[str],
    ours: Path = OWN,
    renamed: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """What netplan makes of the host's files after these changes, which are made to a copy under `root`."""
    for folder in _FOLDERS:
        with suppress(FileNotFoundError):
            shutil.copytree(Path("/", folder), root / folder)
    for path in without:
        (root / path.lstrip("/")).unlink()
    for old, new in (renamed or {}).items():
        (root / old.lstrip("/")).rename(root / new.lstrip("/"))
    if text is not None:
        files.write(root / ours.relative_to("/"), text, 0o600)
    root.mkdir(exist_ok=True)
    if (done := run(["netplan", "generate", f"--root-dir={root}"], check=False)).returncode:
        # Only the verdicts: netplan goes on to quote the line, which may hold a password.
        lines = done.stderr.strip().splitlines()
        said = "\n".join([line for line in lines if str(root) in line] or lines[:1])
        whose = "this host's files" if text is None else f"this host's files together with {ours}"
        said = tail(said.replace(str(root), ""))
        raise SparkfleetError(f"netplan refuses {whose}, so nothing was changed. Mend what it names.{said}")
    made = (path for pattern in GENERATED for path in root.glob(pattern))
    return {str(path.relative_to(root)): path.read_text() for path in made}


def _activate(names: list[str], release: list[str], managed: bool) -> None:
    if managed:
        run(["nmcli", "connection", "reload"])
    else:
        run(["systemctl", "start", "systemd-networkd"])
        run(["networkctl", "reload"])
    for name in release:
        run(["ip", "-4", "address", "flush", "dev", name])
    for name in names:
        up = ["nmcli", f"--wait={_SECONDS}", "connection", "up", "id", f"sparkfleet-{name}"]
        run(up if managed else ["networkctl", "reconfigure", name])


def _await_addresses(wanted: dict[str, str]) -> None:
    deadline = time.monotonic() + _SECONDS
    while True:
        have = {port["name"]: port["addresses"] for port in present_ports()}
        if not (wrong := [name for name, address in wanted.items() if have.get(name) != [address]]):
            return
        if time.monotonic() > deadline:
            found = ", ".join(have.get(wrong[0], [])) or "no address"
            raise SparkfleetError(
                f"{wrong[0]} had {found} in place of {wanted[wrong[0]]}. "
                "Something else configures it: look at `netplan get`, `networkctl` and `nmcli`."
            )
        time.sleep(0.2)


def present_ports() -> list[Port]:
    return connectx.ports(addresses.interfaces())


def mentions(text: str, ports: Sequence[Port]) -> bool:
    for port in ports:
        # As a whole word, or eth1 would be found in eth10.
        if re.search(rf"(?<![A-Za-z0-9]){re.escape(port['name'])}(?![A-Za-z0-9])", text):
            return True
        if port["mac"] and port["mac"] in text.lower():
            return True
    return False


def _free_name(path: str) -> str:
    return _free_name(path + "~") if os.path.lexists(path) else path
