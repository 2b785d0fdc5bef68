"""Changing a node's driver, boot flags and tuning."""

import re
from collections.abc import Iterable
from pathlib import Path

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.cuda import grub
from sparkfleet_runtime.node.layout import RUN, Layout
from sparkfleet_runtime.node.process import progress, run
from sparkfleet_runtime.node.system import apt, before

REBOOT_MARK = RUN / "reboot-for"  # which the reboot itself removes
# The driver's packages, and those that lead to the next kernel. One kernel's own packages never move.
_MOVING = re.compile(r"(?!linux-).*nvidia.*-\d{3}(-.*)?|linux-(?!.*\d\.\d+\.\d+-\d).*nvidia.*")


def to_hold(installed: Iterable[str]) -> list[str]:
    """The prebuilt module fits one kernel and one driver version, so neither may move alone."""
    return sorted(filter(_MOVING.fullmatch, installed))


def hold(layout: Layout) -> None:
    names = to_hold(apt.versions(["*nvidia*"]))
    before.note_holds(set(names) - set(apt.held()))
    apt.hold(names)


def our_holds() -> list[str]:
    """Version 0.1.0 kept no record, and held all that `to_hold` names."""
    record, held = before.read(), apt.held()
    unrecorded = [] if record["is_whole"] else to_hold(held)
    return sorted({*record["holds"], *unrecorded}.intersection(held))


def write(layout: Layout, path: str, text: str) -> None:
    files.write(Path(path), text)


def install_driver(layout: Layout, packages: list[str]) -> None:
    files.write(REBOOT_MARK, "the new driver")
    apt.install(layout, packages)


def set_boot_flags(layout: Layout, path: str, text: str, needs_reboot: bool) -> None:
    grub.update(Path(path), text)
    if needs_reboot:
        files.write(REBOOT_MARK, "the new boot flags")


def set_sysctls(layout: Layout, path: str, text: str) -> None:
    before.note_sysctls(Path(path), text)
    files.write(Path(path), text)
    if (done := run(["sysctl", "--quiet", f"--load={path}"], check=False)).returncode:
        progress(f"{path} takes effect at the next boot: {done.stderr.strip()}")


def reboot(layout: Layout) -> None:
    """Schedules the reboot for a second from now, so that this call still returns."""
    timer = ["--on-active=1", "--timer-property=AccuracySec=100ms"]
    # A desktop session's inhibitor would otherwise refuse it.
    run(["systemd-run", "--quiet", *timer, "systemctl", "reboot", "--check-inhibitors=no"])
