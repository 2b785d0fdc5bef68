"""The Debian image that every host starts from, and the apt mirror that belongs to it."""

import hashlib
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sparkfleet.packages.cache import cache_dir
from sparkfleet.sandbox import cgroups, fences
from sparkfleet.sandbox.machine import KEYRING, locked, output, remove, say, sudo

_BUILD_CAP = cgroups.Cap(memory=2 << 30, tasks=1024)
_SOURCES = "etc/apt/debian.list"  # in the image: the mirrors that mmdebstrap chose
# systemd-container brings systemd-nspawn, which starts the hosts: see boot.sh.
_PACKAGES = "systemd,systemd-sysv,systemd-container,dbus,openssh-server,sudo,python3,iproute2,procps,curl"
_CUSTOMIZE = f"""\
mv /etc/apt/sources.list /{_SOURCES}
useradd --create-home --uid 1000 --shell /bin/bash --password '*' spark
echo 'spark ALL=(ALL) NOPASSWD:ALL' > /etc/sudoers.d/spark
rm -f /etc/ssh/ssh_host_* /etc/resolv.conf /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/99mmdebstrap
touch /etc/resolv.conf
echo 'HostKey /etc/ssh/ssh_host_ed25519_key' > /etc/ssh/sshd_config.d/sandbox.conf
echo 'deb [trusted=yes] file:/mirror/apt ./' > /etc/apt/sources.list
printf '[global]\\nno-index = true\\nfind-links = /mirror/wheels\\n' > /etc/pip.conf
for unit in apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer \\
    e2scrub_reap.service fstrim.timer console-getty.service getty-static.service
do ln -sf /dev/null /etc/systemd/system/$unit; done
"""
_OPTIONS = (
    "--mode=root",
    "--variant=apt",
    f"--keyring={KEYRING}",
    f"--include={_PACKAGES}",
    "--dpkgopt=force-unsafe-io",
    *(f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in ("doc", "man", "locale")),
)


class Image:
    """Cached, shared by all sandboxes, and named by its recipe so that a changed one is built anew."""

    def __init__(self) -> None:
        recipe = hashlib.sha256(repr((_CUSTOMIZE, _OPTIONS)).encode()).hexdigest()
        self.folder = cache_dir("sandbox") / f"image-{recipe[:12]}"
        self.root = self.folder / "root"
        self.mirror = self.folder / "apt"
        self.cgroup = f"sparkfleet-image.{hashlib.sha256(bytes(self.folder)).hexdigest()[:6]}"

    def build(self) -> None:
        if self.root.exists():
            return
        with locked(self.folder):
            if not self.root.exists():
                say("Building the hosts' Debian image (once, about a minute)")
                self._bootstrap()

    def offer(self, packages: Iterable[str]) -> None:
        """Adds packages, and whatever they need beyond the image, to the mirror. Running hosts see them."""
        wanted = set(packages)
        if wanted <= self._offered():
            return
        with locked(self.folder):
            if missing := sorted(wanted - self._offered()):
                say(f"Mirroring {', '.join(missing)}")
                self._download(missing)
                index = output("dpkg-scanpackages", "--multiversion", ".", cwd=self.mirror)
                _replace(self.mirror / "Packages", index)
                _replace(self.folder / "offered", "\n".join(sorted(wanted | self._offered())))

    def discard_killed_build(self) -> None:
        if self.folder.exists():
            with suppress(BlockingIOError), locked(self.folder, wait=False):
                self._discard_partial()

    def _discard_partial(self) -> None:
        cgroups.destroy(self.cgroup)
        remove(*self.folder.glob("partial-*"))

    def _offered(self) -> set[str]:
        record = self.folder / "offered"
        return set(record.read_text().split()) if record.exists() else set()

    def _bootstrap(self) -> None:
        self._discard_partial()
        # Private: the image holds set-uid programs, which get no updates.
        self.folder.chmod(0o700)
        work = Path(tempfile.mkdtemp(prefix="partial-", dir=self.folder))
        try:
            (work / "customize.sh").write_text(_CUSTOMIZE)
            # mmdebstrap ignores this machine's apt settings, among them its proxy.
            proxy = output("apt-config", "dump", "--no-empty", "Acquire::http", "Acquire::https")
            (work / "apt.conf").write_text(proxy)
            cgroups.create(self.cgroup, _BUILD_CAP)
            # In namespaces of its own, its mounts and children end with it.
            namespaces = ("unshare", "--mount-proc", "--pid", "--ipc", "--uts", "--kill-child")
            # A process group reaches across PID namespaces, so the build must not stay in the caller's.
            session = ("setsid", "--fork", "--wait")
            contained = cgroups.inside(
                f"{self.cgroup}/build", *namespaces, *session, *fences.for_image_build()
            )
            hooks = ("--aptopt=./apt.conf", '--customize-hook=chroot "$1" sh -e < customize.sh')
            arguments = (*_OPTIONS, *hooks, "--skip=check/signed-by", "bookworm", "root")
            sudo(*contained, "mmdebstrap", *arguments, cwd=work, doing="Building the image")
            sudo("mv", work / "root", self.root)
        finally:
            self._discard_partial()

    def _download(self, packages: list[str]) -> None:
        """This machine's apt, pointed at the image's sources and state, whatever release it runs itself."""
        lists, config = self.folder / "lists", self.folder / "apt.conf"
        for folder in (lists, self.mirror):
            (folder / "partial").mkdir(parents=True, exist_ok=True)
        self.mirror.chmod(0o755)
        config.write_text("#clear APT::Update;\n#clear APT::Default-Release;\n#clear APT::Architectures;\n")
        settings = {
            "Dir::Etc::SourceList": self.root / _SOURCES,
            "Dir::Etc::Trusted": KEYRING,
            "Dir::Etc::SourceParts": "/dev/null",
            "Dir::Etc::Preferences": "/dev/null",
            "Dir::Etc::PreferencesParts": "/dev/null",
            "Dir::State::Lists": lists,
            "Dir::State::status": self.root / "var/lib/dpkg/status",
            "Dir::State::extended_states": self.folder / "extended_states",
            "Dir::Cache": self.folder,
            "Dir::Cache::Archives": self.mirror,
            "Debug::NoLocking": "true",
            "Acquire::Languages": "none",
            "Acquire::Retries": "3",
        }
        apt = ("apt-get", "-c", str(config), *(f"-o{name}={value}" for name, value in settings.items()))
        output(*apt, "update", "--error-on=any", doing="Reading Debian's package lists")
        download = ("install", "--yes", "--download-only", "--no-install-recommends", "--", *packages)
        output(*apt, *download, doing="Downloading from Debian 12")


def _replace(path: Path, text: str) -> None:
    draft = path.with_suffix(".new")
    draft.write_text(text)
    draft.chmod(0o644)
    draft.replace(path)
