"""Simulated Sparks with the hardware that a report records.

    sparks = Replay(new_lab, tmp_path, "tests/data/reports/slow-link.json")
    assert "[check: link-speed]" in sparks.deploy(ok=False)

`python -m tests.report.replay FILE` boots them, and compares the checks that fail with the report's.
"""

import json
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
import yaml

from sparkfleet.cuda.wants import GRUB, PINS
from sparkfleet.fabric import netplan
from sparkfleet.sandbox import machine
from sparkfleet.sandbox.wiring import Interface
from sparkfleet.site.check_names import CHECK_NAMES
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.builds.stamps import CHECKS
from sparkfleet_runtime.node.fabric import arp
from sparkfleet_runtime.node.fabric.netplan import OWN
from sparkfleet_runtime.node.process import MISSING
from tests.report import recording
from tests.report.support import take_report
from tests.sandbox.lab import started
from tests.serving.fleet import VARIABLES, standin_stack
from tests.spark.simulation import NCCL_NAMES, Sparks

SCRIPT = "/usr/local/lib/recorded.py"
_NETPLAN = "/etc/recorded-netplan"  # It goes into place after the boot, which would apply it.
_NCCL = "/opt/libnccl.so.2"  # The stand-in stack has none.
_REAL_PACKAGES = ("netplan.io", "iputils-ping")


class Replay(Sparks):
    """spark-1 is the report's first host that was reached, and so on."""

    def __init__(self, new_lab, folder, path, cluster=0):
        self.recorded = recording.load(path, cluster)
        hosts = self.recorded.hosts
        self._hosts = {f"spark-{number}": host for number, host in enumerate(hosts, start=1)}
        self._segments = _segments(hosts)
        super().__init__(new_lab, folder, fabric=self._ports, dgx_os=False, hosts=len(hosts))
        self.lab.each(self._settle)
        self.lab.variables |= self._settings()

    def _ports(self, number, count):
        host = self.recorded.hosts[number - 1]
        interfaces = []
        for port in host.fabric.ports:
            address = str(port.addresses[0]) if port.addresses else None
            segment = self._segments[f"{host.name} {port.socket}"]
            interfaces.append(Interface(port.name, segment, address, port.mtu))
        return interfaces

    def _dress(self, host):
        """Every path is our own. The report gives only contents."""
        super()._dress(host)
        recorded = self._hosts[host.name]
        hardware = recorded.hardware
        script = "#!/usr/bin/python3\n" + (Path(__file__).parent / "host/recorded.py").read_text()
        host.add_file(SCRIPT, script)
        host.add_file("/etc/recorded-spark.json", recorded.model_dump_json())
        for verb in ("boot", "follow"):
            drop_in = f"[Service]\nExecStart=\nExecStart=python3 {SCRIPT} {verb}\n"
            host.add_file(f"/etc/systemd/system/spark-{verb}.service.d/recorded.conf", drop_in)
        if any(answer.status != MISSING for answer in hardware.nvidia_smi.values()):
            host.add_file("/usr/bin/nvidia-smi", script, 0o755)
        if hardware.nvcc.status != MISSING:
            host.add_file("/usr/local/cuda/bin/nvcc", script, 0o755)
        host.add_file(_NCCL, NCCL_NAMES)
        if recorded.fabric.restricts_arp:
            host.add_file(str(arp.SYSCTLS), arp.render(port.name for port in recorded.fabric.ports))
        for path, text in (_system_files(hardware) | _netplans(recorded.fabric)).items():
            host.add_file(path, text, 0o600 if path.startswith(_NETPLAN) else 0o644)

    def _settle(self, host):
        recorded = self._hosts[host.name]
        if packages := [name for name in _REAL_PACKAGES if name in recorded.hardware.packages]:
            install = f"apt-get install -y --no-install-recommends {' '.join(packages)}"
            self.on(host.name, f"apt-get update && {install}")
        self.lab.on(host.name, "python3", SCRIPT, "settle")
        for port in recorded.fabric.ports:
            if port.up and not port.carrier:
                self.lab.cut(host.name, port.name)
            elif self._drops_jumbo_frames(recorded, port):
                hub_port = host.ports(port.name)[port.name]
                machine.sudo("ip", "-netns", self.lab.hub, "link", "set", hub_port, "mtu", "1500")

    def _drops_jumbo_frames(self, recorded, port):
        """If every peer's jumbo ping of the port was lost, the fault is on the way to it."""
        echoes = set()
        for peer in self.recorded.hosts:
            echoes.update(peer.fabric.echoes.get(str(address.ip)) for address in port.addresses)
        return port.mtu >= 9000 and echoes - {None} == {"small"}

    def _settings(self):
        settings = self.recorded.hosts[0].settings
        skipped = {*VARIABLES["sparkfleet_skip_checks"], *settings.skip_checks}
        cuda = self.recorded.stack.cuda.model_dump() if self.recorded.stack else {}
        table = "".join(f"{name} = {json.dumps(value)}\n" for name, value in cuda.items())
        stack = standin_stack(self.folder, self.lab.wheelhouse, device="cuda", tables=f"[cuda]\n{table}")
        values = settings.model_dump() | {
            "skip_checks": sorted(skipped & {*CHECK_NAMES}),
            "stack": str(stack),
        }
        values["nccl_library"] = _NCCL
        if self.recorded.fabric_subnet:
            values["fabric_subnet"] = str(self.recorded.fabric_subnet)
        return {f"sparkfleet_{name}": value for name, value in values.items()}


def _segments(hosts):
    """The bridge of each socket. Sockets that heard each other share one."""
    groups = []
    unseen = set()
    for host in hosts:
        for port in host.fabric.ports:
            socket = f"{host.name} {port.socket}"
            joined = {socket, *host.fabric.cables.get(port.socket, ())}
            # A port that is off shows no cable. The first sockets are then taken to share a switch.
            if not port.up and port.socket == "p0":
                unseen.add(socket)
                joined |= unseen
            others = [group for group in groups if group.isdisjoint(joined)]
            groups = [*others, joined.union(*(group for group in groups if group not in others))]
    return {socket: f"cable{number}" for number, group in enumerate(groups, start=1) for socket in group}


def _system_files(hardware):
    files = {"/usr/lib/os-release": _assignments(hardware.os_release)}
    if hardware.dgx_release is not None:
        files["/etc/dgx-release"] = _assignments(hardware.dgx_release)
    if PINS in hardware.own_files:
        files[PINS] = hardware.own_files[PINS]
    if GRUB in hardware.own_files:
        # update-grub runs this file, so it is written anew from the flags in it.
        flags = re.findall(r"(?<= )[\w.]+=[\w.,-]+", hardware.own_files[GRUB], re.ASCII)
        files[GRUB] = f'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX {" ".join(flags)}"\n'
    if entry := hardware.next_boot:
        default = "0" if entry.is_default else "1"
        line = f"linux /boot/vmlinuz-{entry.kernel} {' '.join(entry.flags)}"
        files["/boot/grub/grub.cfg"] = f'set default="{default}"\n{line}\n'
    if hardware.watchdog and hardware.watchdog.error:
        files["/etc/spark-lacks-sbsa_gwdt"] = ""
    return files


def _assignments(values):
    return "".join(f'{name}="{value}"\n' for name, value in values.items())


def _netplans(fabric):
    files = {f"{_NETPLAN}/.keep": ""}
    if own := {name: str(address) for name, address in fabric.own_netplan.items()}:
        files[f"{_NETPLAN}/{OWN.name}"] = netplan.render(own, network_manager=False)
    for number, theirs in enumerate(fabric.other_netplans, start=40):
        stanzas = {"other0": {"dhcp4": True, "optional": True}} if theirs.configures_others else {}
        for port in fabric.ports:
            if port.name in theirs.ports:
                addresses = [str(address) for address in port.addresses] or ["192.0.2.1/24"]
                source = {"dhcp4": True} if theirs.dhcp else {"addresses": addresses}
                stanzas[port.name] = {"mtu": port.mtu, **source}
        files[f"{_NETPLAN}/{number}-theirs.yaml"] = yaml.safe_dump(
            {"network": {"version": 2, "ethernets": stanzas}}
        )
    return files


@click.command()
@click.argument("path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--cluster", default=0, help="Which of the report's clusters, counted from 0.")
def main(path, cluster):
    """Boots the hosts of a report, and exits 0 if the same checks of the hosts fail on them."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        try:
            sparks = Replay(lambda *a, **k: stack.enter_context(started(*a, **k)), folder, path, cluster)
        except SparkfleetError as error:
            click.echo(f"error: {error}", err=True)
            sys.exit(2)
        replayed = recording.load(take_report(sparks.lab, folder).path)

    is_same = True
    for theirs, ours in zip(sparks.recorded.hosts, replayed.hosts, strict=True):
        failed = [check for check in theirs.failed if check not in CHECKS]
        is_same = is_same and failed == ours.failed
        in_report, here = (", ".join(checks) or "none" for checks in (failed, ours.failed))
        click.echo(f"{theirs.name}: failed in the report: {in_report}; here: {here}")
    sys.exit(0 if is_same else 1)


if __name__ == "__main__":
    main()
