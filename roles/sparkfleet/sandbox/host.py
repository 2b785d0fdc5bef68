"""One sandbox host: its identity, its power switch and its cables."""

import json
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparkfleet.sandbox import cgroups, fences, network
from sparkfleet.sandbox.machine import Word, as_root, output, sudo, tail
from sparkfleet.sandbox.wiring import Interface
from sparkfleet_runtime.errors import SparkfleetError

_BOOT = Path(__file__).with_name("boot.sh")
# sudo hangs up its terminal on leaving, which can come before setsid has got away from it.
_DETACH = """umask 022; trap '' HUP; exec setsid --fork "$@" < /dev/null >> boot.log 2>&1"""
# The working directory stays with one process, while its id may pass to any of this machine's.
_ENTER = """
    cd "/proc/$1"
    grep -qF "/$2/payload/init.scope" cgroup || { echo "$2 is not running" >&2; exit 1; }
    shift 2
    exec nsenter --mount=ns/mnt --uts=ns/uts --ipc=ns/ipc --net=ns/net --pid=ns/pid --cgroup=ns/cgroup "$@"
"""
_STAGE = "/mirror/binds"
_SETUP_SCRIPT = "/mirror/setup.sh"
_SETUP_UNIT = f"""\
[Unit]
DefaultDependencies=no
Before=sysinit.target nftables.service
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -e {_SETUP_SCRIPT}
"""
_SETUP_WANTED = "[Unit]\nWants=sandbox-setup.service\n"
# The network namespace outlives a reboot, which on a real host forgets the firewall's rules.
_FLUSH_FIREWALL = "if [ -x /usr/sbin/nft ]; then /usr/sbin/nft flush ruleset; fi"


class Host:
    def __init__(self, folder: Path, hub: str) -> None:
        self.name = folder.name
        self.folder = folder
        self.files = folder / "files"  # Copied over the image before the first boot.
        self.binds: dict[str, Path] = {}  # Path on the host -> this machine's, mounted read-only.
        self.hub = hub
        self.namespace = f"{hub}.{self.name}"
        self._cgroup = f"{hub}/{self.name}"

    @property
    def interfaces(self) -> list[Interface]:
        return [Interface(**fields) for fields in self._read("interfaces.json")]

    @property
    def address(self) -> str:
        return str(self.interfaces[0].address).partition("/")[0]

    @property
    def public_key(self) -> str:
        return (self.files / "etc/ssh/ssh_host_ed25519_key.pub").read_text().strip()

    @property
    def powered(self) -> bool:
        return bool(cgroups.processes(self._cgroup))

    def create(self, image: Path, interfaces: Sequence[Interface], authorized_key: Path) -> None:
        for name in ("etc/ssh", "home/spark/.ssh"):
            (self.files / name).mkdir(parents=True)
        (self.folder / "image").symlink_to(image)
        (self.folder / "interfaces.json").write_text(json.dumps([asdict(item) for item in interfaces]))
        (self.folder / "network.ip").write_text(network.boot_commands(interfaces))
        self.add_file("/etc/hostname", f"{self.name}\n")
        self.add_file("/etc/hosts", f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n::1 ip6-localhost\n")
        self.add_file("/etc/machine-id", "")
        self.add_file("/home/spark/.ssh/authorized_keys", authorized_key.read_text())
        (self.files / "home/spark/.ssh").chmod(0o700)
        generate_key(self.files / "etc/ssh/ssh_host_ed25519_key")
        self.add_file("/etc/systemd/system/sandbox-setup.service", _SETUP_UNIT)
        self.add_file("/etc/systemd/system/sysinit.target.d/setup.conf", _SETUP_WANTED)
        for unit in fences.MASKED_UNITS:
            (self.files / "etc/systemd/system" / unit).symlink_to("/dev/null")
        (self.folder / "first-boot").touch()

    def add_file(self, path: str, text: str, mode: int = 0o644) -> None:
        """Before the first boot only."""
        target = self.files / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text)
        target.chmod(mode)

    def add_tree(self, folder: Path) -> None:
        """Lays a folder over the host's root. Before the first boot only."""
        shutil.copytree(folder, self.files, symlinks=True, dirs_exist_ok=True)

    def save_binds(self) -> None:
        # nspawn mounts /proc and /sys over its own binds, so the host moves those into place as it boots.
        late = [path for path in self.binds if path.startswith(("/proc/", "/sys/"))]
        targets = {path: f"{_STAGE}{path}" if path in late else path for path in self.binds}
        options = [f"--bind-ro={_escaped(self.binds[path])}:{_escaped(targets[path])}" for path in targets]
        (self.folder / "options.json").write_text(json.dumps(options))
        setup = [_FLUSH_FIREWALL]
        for path in fences.READ_ONLY:
            setup.append(f"if [ -e {path} ]; then mount --bind --read-only {path} {path}; fi")
        for path in late:
            setup.append(shlex.join(["mount", "--bind", targets[path], path]))
        self.add_file(_SETUP_SCRIPT, "\n".join(setup) + "\n")

    def power_on(self) -> None:
        """Boots the host. Go through `Sandbox.start`, which makes the capped group that the host joins."""
        self.power_off()
        network_namespace = ("nsenter", f"--net={network.NAMESPACES / self.namespace}")
        mount_namespace = ("unshare", "--mount", "--propagation=private")
        options = (f"--machine={self.name}", *fences.nspawn_options(), *self._read("options.json"))
        boot = (*network_namespace, *mount_namespace, "sh", _BOOT, *options)
        sudo(*cgroups.inside(self._cgroup, "sh", "-c", _DETACH, "-", *boot), cwd=self.folder)

    def power_off(self) -> None:
        """Like pulling the plug. The disk stays."""
        cgroups.destroy(self._cgroup)

    def boot_log(self) -> str:
        return tail((self.folder / "boot.log").read_text(errors="replace"))

    def init_process(self) -> int | None:
        """This machine's id for the host's process 1."""
        for folder in cgroups.folders(self._cgroup):
            members = folder / "payload/init.scope/cgroup.procs"
            if members.exists() and (ids := members.read_text().split()):
                return int(ids[0])
        return None

    def console(self, *argv: Word) -> list[str]:
        """A command line that runs `argv` as the host's root, without the network and within the cap."""
        init = self.init_process()
        if not init:
            raise SparkfleetError(f"{self.name} is not running.")
        enter = (*fences.for_console(), "sh", "-ec", _ENTER, "-", str(init), self._cgroup)
        # A process group reaches across PID namespaces, so the command must not stay in ours.
        return as_root(*cgroups.inside(f"{self.hub}/console", *enter, "setsid", "--wait", *argv))

    def ports(self, *names: str) -> Mapping[str, str]:
        """The hub's port for each named interface, or for all of them."""
        ports = {item.name: network.port(self.name, index) for index, item in enumerate(self.interfaces)}
        return {name: ports[name] for name in names or ports}

    def _read(self, name: str) -> Any:
        return json.loads((self.folder / name).read_text())


def generate_key(path: Path) -> None:
    output("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "sparkfleet-sandbox", "-f", path)


def _escaped(path: str | Path) -> str:
    return str(path).replace("\\", "\\\\").replace(":", "\\:")
