"""A lab's disks and cables at one moment, to which it can go back. That costs a boot.

snapshot = Snapshot(lab)
snapshot.rewind()

A fleet that only serves has a cheaper way back: `Fleet.reset` in tests/serving/fleet.py.
"""

import json
import subprocess
import tempfile
from pathlib import Path

from sparkfleet.sandbox import machine
from tests.sandbox.lab import wait_until

# The extended attributes are overlayfs's. Times are compared to the nanosecond.
COPY = ("rsync", "-aHX", "--numeric-ids", "--delete", "--modify-window=-1", "--exclude=/var/log/journal")
FILES_VANISHED = 24


class Snapshot:
    def __init__(self, lab):
        self.lab = lab
        self._folder = Path(tempfile.mkdtemp(prefix="snapshot-", dir=lab.folder))
        self._variables = dict(lab.variables)
        self._ports = self._hub_ports()
        self._addresses = lab.each(self._addresses_of)
        lab.each(lambda host: _copy(host.folder / "upper", self._folder / host.name))
        lab.unused_snapshot = self

    def rewind(self):
        """The hosts are left running for the first user of a snapshot that has just been taken."""
        lab = self.lab
        is_unused = lab.unused_snapshot is self
        lab.unused_snapshot = None
        lab.variables = dict(self._variables)
        if is_unused:
            return
        lab.each(lambda host: host.power_off())
        lab.each(lambda host: _copy(self._folder / host.name, host.folder / "upper"))
        lab.shape(None)
        machine.sudo("ip", "-netns", lab.hub, "-batch", "-", stdin=self._ports)
        lab.start(lab.hosts)
        wait_until(lambda: lab.each(self._addresses_of) == self._addresses)

    def _hub_ports(self):
        """The commands that put the hub's end of each cable as it is now."""
        ours = {port for host in self.lab.hosts for port in host.ports().values()}
        commands = ""
        for link in json.loads(machine.sudo("ip", "-netns", self.lab.hub, "-json", "link")):
            if link["ifname"] in ours:
                state = "up" if "UP" in link["flags"] else "down"
                commands += f"link set {link['ifname']} mtu {link['mtu']} {state}\n"
        return commands

    def _addresses_of(self, host):
        listing = machine.sudo("ip", "-netns", host.namespace, "-4", "-oneline", "address")
        return sorted(line.split()[1:4] for line in listing.splitlines())


def _copy(source, target):
    done = subprocess.run(machine.as_root(*COPY, f"{source}/", target), capture_output=True, text=True)
    assert done.returncode in (0, FILES_VANISHED), done.stderr
