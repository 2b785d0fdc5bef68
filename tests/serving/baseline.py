"""A fleet's files and settings at one moment, to which it can go back without a boot."""

import itertools
import re

from sparkfleet.sandbox import machine
from tests.sandbox.lab import wait_until

# All that deploys and tests write, but for packages. The root must lie in one of these.
FOLDERS = "etc opt srv usr/local var/tmp"
# Times are compared to the nanosecond, and a file that is the same keeps its inode and its stamps.
COPY = "rsync -aHR --delete --modify-window=-1 --exclude='systemd-private-*'"
UNITS = "sparkfleet-watch sparkfleet-serve sparkfleet-check sparkfleet-fusions"
RUNNING = "systemctl show --property=Id,MainPID sparkfleet-watch sparkfleet-serve"
STAMPED = re.compile("/(artifacts|builds|fusions|releases)/")  # Only files in these have stamps.
# A file that was put back has a new ctime, which the next deploy would take for an edit.
RESTAMP = """
import pathlib, sys
if not pathlib.Path(sys.argv[1], "agent.pyz").exists():
    sys.exit()  # The host is bare.
sys.path.insert(0, sys.argv[1] + "/agent.pyz")
from sparkfleet_runtime.node.artifacts import upkeep
from sparkfleet_runtime.node.builds import contents
from sparkfleet_runtime.node.layout import Layout

layout = Layout(pathlib.Path(sys.argv[1]))
contents.restamp_releases(layout)
if upkeep.assess(layout):
    upkeep.carry_out(layout)
"""
_numbers = itertools.count(1)


class Baseline:
    """The hosts need rsync, which any deploy installs. `stamped` is false for the last release's hosts."""

    def __init__(self, fleet, stamped=True):
        self._fleet, self._lab, self._stamped = fleet, fleet.lab, stamped
        self._folder = f"/var/baseline-{next(_numbers)}"
        self._variables = dict(self._lab.variables)
        self._serving = [host.name for host in self._lab.hosts if self._is_serving(host.name)]
        self._lab.each(self._save)
        self._running = self._everywhere(RUNNING)

    def restore(self):
        """Ranks start again only if a file or a process has changed."""
        lab = self._lab
        lab.variables = dict(self._variables)
        ports = [port for host in lab.hosts for port in host.ports().values()]
        machine.sudo(
            "ip", "-netns", lab.hub, "-batch", "-", stdin="".join(f"link set {p} up\n" for p in ports)
        )
        if off := [host for host in lab.hosts if not host.powered]:
            lab.start(off)
        differences = f"cd {self._folder} && {COPY} --dry-run --omit-dir-times --itemize-changes {FOLDERS} /"
        found = self._everywhere(f"systemctl start ssh && {differences} && {RUNNING}")
        if found == self._running and all(map(self._is_serving, self._serving)):
            return
        # All stop before any starts, so that no watchdog hears of a deployment that is gone.
        lab.each(self._put_back)
        self._everywhere(
            "if systemctl -q is-enabled sparkfleet-watch; then systemctl start sparkfleet-watch; fi"
        )
        wait_until(lambda: all(map(self._is_serving, self._serving)), timeout=90, interval=0.1)
        self._running = self._everywhere(RUNNING)

    def _save(self, host):
        self._lab.on(host.name, f"cd / && {COPY} {FOLDERS} {self._folder}")

    def _put_back(self, host):
        script = f"""
            set -e
            systemctl stop {UNITS} || true
            rm -rf /run/sparkfleet/*
            nft delete table inet sparkfleet || true
            cd {self._folder}
            {COPY} --itemize-changes {FOLDERS} /
            # systemd notices only a unit that is newer than the one it has read.
            systemctl daemon-reload
        """
        changes = self._lab.on(host.name, script).stdout
        if self._stamped and STAMPED.search(changes):
            restamp(self._lab, host.name, self._fleet.root)
            self._save(host)

    def _is_serving(self, host):
        return self._fleet.watch(host).get("phase") == "serving"

    def _everywhere(self, line):
        return self._lab.each(lambda host: self._lab.on(host.name, line).stdout)


def restamp(lab, host, root):
    lab.on(host, "python3", "-I", "-c", RESTAMP, root)
