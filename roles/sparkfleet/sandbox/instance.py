"""A sandbox: some hosts, their network, and the folder that holds their keys and disks."""

import hashlib
import os
import re
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from sparkfleet.packages.cache import cache_dir
from sparkfleet.sandbox import access, capacity, cgroups, machine, network, wiring
from sparkfleet.sandbox.host import Host, generate_key
from sparkfleet.sandbox.image import Image
from sparkfleet_runtime.errors import InputError, SparkfleetError

DEFAULT_HOSTS = 4
MAX_HOSTS = 40
# What every deploy installs, whatever the stack.
_ALWAYS_OFFERED = ("nftables", "rsync")
_BOOT_TIMEOUT_S = 180
_MARK = ".sparkfleet-sandbox"


class Sandbox:
    def __init__(self, name: str | None = None, memory: capacity.Memory | None = None) -> None:
        self._memory = memory
        self.name = name or os.environ.get("SPARKFLEET_SANDBOX") or "default"
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", self.name):
            raise InputError(f"SPARKFLEET_SANDBOX is {self.name!r}. Use up to 40 letters, digits, - and _.")
        self.folder = cache_dir("sandbox") / "instances" / self.name
        self.wheelhouse = cache_dir("sandbox/wheels")
        self.inventory = self.folder / "hosts.yml"
        # Holds a host while it is made or deleted, so that a killed command leaves no half of one in use.
        self._partial = self.folder / "partial"
        # Namespaces and cgroups are machine-wide, so their names also tell users' caches apart.
        self.hub = f"sparkfleet-{self.name}-{hashlib.sha256(bytes(self.folder)).hexdigest()[:6]}"

    @property
    def hosts(self) -> list[Host]:
        folders = sorted(self.folder.glob("spark-*"), key=lambda folder: (len(folder.name), folder.name))
        return [Host(folder, self.hub) for folder in folders]

    @property
    def is_up(self) -> bool:
        """The inventory is written last, and the namespace is gone once this machine has restarted."""
        return self.inventory.exists() and (network.NAMESPACES / self.hub).exists()

    @property
    def size(self) -> int:
        """How many hosts there are, or else how many a start would make."""
        return len(self.hosts) if self.is_up else DEFAULT_HOSTS

    def up(
        self,
        hosts: int = DEFAULT_HOSTS,
        *,
        fabric: wiring.Fabric = wiring.switch,
        packages: Iterable[str] = (),
        prepare: Callable[[Host], None] | None = None,
        variables: Mapping[str, object] | None = None,
    ) -> None:
        """Starts fresh hosts in place of any old ones. `prepare` sees each host before its first boot."""
        if not 1 <= hosts <= MAX_HOSTS:
            raise InputError(f"A sandbox has 1 to {MAX_HOSTS} hosts, not {hosts}.")
        machine.require()
        self.check_room(hosts)
        machine.install_tools()
        image = Image()
        image.build()
        image.offer([*_ALWAYS_OFFERED, *packages])
        self.down()
        try:
            self._create(image, hosts, fabric, prepare)
            self.start(self.hosts)
            self.write_inventory(self.inventory, variables)
        except BaseException:
            self.down()
            raise

    def ensure_up(self, hosts: int, packages: Iterable[str] = (), model: Path | None = None) -> None:
        """Like `up`, but keeps the first `hosts` that exist, and powers on those that are off.

        Without a `model`, the inventory keeps the one that it names.
        """
        machine.require()
        with machine.locked(self.folder.parent):
            if not self.is_up:
                self.up(hosts, packages=packages, variables=_naming(model))
                return
            variables = _naming(model or access.model_in(self.inventory))
            Image().offer(packages)
            self._resize(hosts)
            access.write_ssh_settings(self.folder, self.hosts)
            self.write_inventory(self.inventory, variables)
            self.start([host for host in self.hosts if not host.powered])

    def check_room(self, hosts: int) -> cgroups.Cap:
        """Refuses before the downloads what a start would refuse after them. Returns the cap to expect."""
        cgroups.require_controllers()
        memory = self._wanted(hosts)
        present = cgroups.running().get(self.hub)
        if present and hosts <= len(self.hosts):
            return present
        return capacity.refit(self.hub, memory)

    def down(self) -> None:
        """Finds everything by name, not from a record, so that it also clears up after a crash."""
        if self.folder.exists() and not self._made_folder():
            raise SparkfleetError(
                f"{self.folder} is not a sandbox's folder, so it was left alone. "
                "Move it, or choose another name in SPARKFLEET_SANDBOX."
            )
        self._stop()
        if self.folder.exists():
            # The mark goes last, so that a `down` that was cut short can be repeated.
            (self.folder / _MARK).touch()
            machine.remove(*(path for path in self.folder.iterdir() if path.name != _MARK))
            machine.remove(self.folder)

    def start(self, hosts: Sequence[Host]) -> None:
        with capacity.admitted(self.hub, self._wanted(len(self.hosts))):
            for host in hosts:
                host.power_on()
        for host in hosts:
            self.wait_for_ssh(host)

    def wait_for_ssh(self, host: Host) -> None:
        deadline = time.monotonic() + _BOOT_TIMEOUT_S
        env = self.environment()
        command = self.command(["ssh", "-n", host.name, "true"], env)
        while (attempt := subprocess.run(command, env=env, capture_output=True, text=True)).returncode:
            if not host.powered or time.monotonic() > deadline:
                raise SparkfleetError(
                    f"{host.name} did not start: {attempt.stderr.strip()}\n{host.boot_log()}"
                )
            time.sleep(0.2)

    def write_inventory(
        self,
        path: Path,
        variables: Mapping[str, object] | None = None,
        host_variables: Mapping[str, Mapping[str, object]] | None = None,
    ) -> Path:
        access.write_inventory(path, self.folder, self.hosts, variables or {}, host_variables or {})
        return path

    def environment(self) -> dict[str, str]:
        path = [str(self.folder / "bin"), sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
        return {
            **os.environ,
            "ANSIBLE_INVENTORY": os.environ.get("ANSIBLE_INVENTORY") or str(self.inventory),
            "PATH": os.pathsep.join(path),
            "SPARKFLEET_SANDBOX": self.name,
        }

    def command(self, argv: Sequence[str], env: Mapping[str, str]) -> list[str]:
        """A command line that runs `argv` as the sandbox's controller. Start it with `env`."""
        return machine.in_namespace(network.NAMESPACES / self.hub, list(argv), env)

    def _wanted(self, hosts: int) -> capacity.Memory:
        return self._memory or capacity.wanted(hosts)

    def _stop(self) -> None:
        self.inventory.unlink(missing_ok=True)
        cgroups.destroy(self.hub)
        network.destroy(self.hub)

    def _made_folder(self) -> bool:
        if self.folder.is_symlink() or not self.folder.is_dir():
            return False
        # The last release left no mark, and a start that was killed at once leaves an empty folder.
        signs = (self.folder / _MARK, self.folder / "spark-1/interfaces.json")
        return any(sign.exists() for sign in signs) or not any(self.folder.iterdir())

    def _create(
        self, image: Image, count: int, fabric: wiring.Fabric, prepare: Callable[[Host], None] | None
    ) -> None:
        # Private: the hosts' disks hold set-uid programs, and the key gives root on them.
        self.folder.mkdir(parents=True, mode=0o700)
        (self.folder / _MARK).touch()
        self.wheelhouse.chmod(0o755)
        generate_key(self.folder / "id_ed25519")
        network.create(self.hub)
        for number in range(1, count + 1):
            self._add(image, number, fabric(number, count), prepare)
        access.write_ssh_settings(self.folder, self.hosts)

    def _resize(self, count: int) -> None:
        self._discard_partial()
        if count > len(self.hosts):
            capacity.grow(self.hub, self._wanted(count))
        for host in reversed(self.hosts[count:]):
            machine.say(f"Deleting {host.name} and its disk")
            host.power_off()
            self._partial.mkdir()
            host.folder.rename(self._partial / host.name)
            self._discard_partial()
        for number in range(len(self.hosts) + 1, count + 1):
            machine.say(f"Adding spark-{number}")
            image = Image()
            image.build()
            self._add(image, number, wiring.switch(number, count))

    def _add(
        self,
        image: Image,
        number: int,
        fabric: Sequence[wiring.Interface],
        prepare: Callable[[Host], None] | None = None,
    ) -> None:
        host = Host(self._partial / f"spark-{number}", self.hub)
        host.create(image.root, [wiring.management(number), *fabric], self.folder / "id_ed25519.pub")
        host.binds.update({"/mirror/apt": image.mirror, "/mirror/wheels": self.wheelhouse})
        if prepare:
            prepare(host)
        host.save_binds()
        network.connect(self.hub, host.name, host.interfaces)
        host.folder.rename(self.folder / host.name)
        self._partial.rmdir()

    def _discard_partial(self) -> None:
        if self._partial.exists():
            for folder in self._partial.iterdir():
                network.disconnect(self.hub, folder.name)
            machine.remove(self._partial)


def _naming(model: Path | str | None) -> dict[str, str]:
    return {"sparkfleet_model": str(model)} if model else {}
