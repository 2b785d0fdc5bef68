"""Our files in /etc that hold settings, the sysctls that they set, and our holds."""

from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.cuda import repository, setup
from sparkfleet_runtime.node.fabric import arp
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run
from sparkfleet_runtime.node.removal import boot_fixes, erasing
from sparkfleet_runtime.node.serving import units
from sparkfleet_runtime.node.system import apt, before

SYSCTL_FILES = (Path("/etc/sysctl.d/90-sparkfleet.conf"), arp.SYSCTLS)
LIMITS = Path("/etc/security/limits.d/90-sparkfleet.conf")
_KERNEL_DEFAULTS = {"vm/compaction_proactiveness": "20"}


class Sysctl(TypedDict):
    path: str
    now: str
    old: str
    is_known: bool  # if not, `old` is the default


class ConfigurationSurvey(TypedDict):
    files: list[str]
    sysctls: list[Sysctl]
    holds: list[str]  # that we set
    doubtful_holds: list[str]  # that a version without a record may have set
    packages: list[str]  # that we installed, and that are still there


def survey(record: before.Record) -> ConfigurationSurvey:
    held = set(apt.held())
    doubtful = [] if record["is_whole"] else setup.to_hold(held - set(record["holds"]))
    return ConfigurationSurvey(
        files=[str(path) for path in _files()],
        sysctls=_sysctls(record),
        holds=sorted(held.intersection(record["holds"])),
        doubtful_holds=doubtful,
        packages=sorted(apt.versions(record["packages"])) if record["packages"] else [],
    )


def release_holds(layout: Layout, names: list[str]) -> None:
    apt.run_when_unlocked("dpkg", "--set-selections", input="".join(f"{name} install\n" for name in names))


def restore_sysctls(layout: Layout) -> None:
    for sysctl in _sysctls(before.read()):
        set_sysctl(sysctl["path"], sysctl["old"])


def set_sysctl(path: str, value: str) -> None:
    """A port's may have gone with its cable."""
    with suppress(FileNotFoundError):
        (before.SYSCTLS / path).write_text(f"{value}\n")


def delete_files(layout: Layout) -> None:
    for path in _files():
        path.unlink()


def remove_folders() -> None:
    """Those that a write of ours has made: they are empty now, and no package has them."""
    needrestart = Path(units.NEEDRESTART).parent
    for folder in (*(path.parent for path in _all_paths()), boot_fixes.GRUB.parent, needrestart.parent):
        is_empty = folder.is_dir() and not any(folder.iterdir())
        if is_empty and run(["dpkg-query", "--search", folder], check=False).returncode == 1:
            erasing.remove_if_empty([folder])


def _files() -> list[Path]:
    return erasing.with_drafts(_all_paths())


def _all_paths() -> list[Path]:
    return [*SYSCTL_FILES, LIMITS, Path(units.NEEDRESTART), *repository.own_files()]


def _sysctls(record: before.Record) -> list[Sysctl]:
    """A value that somebody has changed since ours stays."""
    found = []
    for file in SYSCTL_FILES:
        for line in (files.read(file) or "").splitlines():
            for path in before.sysctl_paths(line):
                now = _value(path)
                old = record["sysctls"].get(path) or _default(path)
                if now and old and now != old and now == line.partition("=")[2].strip():
                    found.append(Sysctl(path=path, now=now, old=old, is_known=path in record["sysctls"]))
    return found


def _default(path: str) -> str | None:
    if path.startswith("net/ipv4/conf/"):
        return _value(f"net/ipv4/conf/default/{Path(path).name}")
    return _KERNEL_DEFAULTS.get(path)


def _value(path: str) -> str:
    return (files.read(before.SYSCTLS / path) or "").strip()
