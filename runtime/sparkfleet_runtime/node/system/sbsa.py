"""The firmware's SBSA watchdog, which resets a GB10 every 20 minutes unless Linux has its driver.

Ubuntu's generic kernel packages blacklist that driver for every kernel, and modules-load.d obeys them.
`modprobe` does not when it is given the name, so a unit runs it at each boot.
"""

from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run

MODULE = "sbsa_gwdt"
DEVICES = Path("/sys/bus/platform/devices")
UNIT = Path("/etc/systemd/system/sparkfleet-sbsa-watchdog.service")
# As DGX OS has it. With the default, a kernel that lacks a fix for this chip may miss a refresh.
_ARGUMENTS = (MODULE, "action=1")
_UNIT_TEXT = f"""\
[Unit]
Description=Loads the SBSA watchdog's driver, without which the firmware resets this host

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=modprobe {" ".join(_ARGUMENTS)}

[Install]
WantedBy=multi-user.target
"""


class Watchdog(TypedDict):
    has_driver: bool
    loads_at_boot: bool
    error: str  # why the driver cannot be loaded


def survey(layout: Layout) -> Watchdog | None:
    """None on a host whose firmware has no such watchdog."""
    if not _devices():
        return None
    has_driver = _has_driver()
    return Watchdog(
        has_driver=has_driver,
        loads_at_boot=_loads_at_boot(),
        error="" if has_driver else _modprobe("--dry-run"),
    )


def load(layout: Layout) -> None:
    """Loads the driver now, and has every boot do so."""
    if not _has_driver():
        error = _modprobe()
        if not _has_driver():
            raise SparkfleetError(
                f"{MODULE} did not take over the firmware's watchdog, which resets a GB10 every 20 minutes: "
                f"{error or 'modprobe gave no error'}. See `dmesg | grep sbsa`. If this host stays up for "
                "longer than that, add sbsa-watchdog to sparkfleet_skip_checks."
            )
    files.write(UNIT, _UNIT_TEXT)
    run(["systemctl", "enable", UNIT.name])


def _devices() -> list[Path]:
    return list(DEVICES.glob("sbsa-gwdt.*"))


def _has_driver() -> bool:
    return all((device / "driver").exists() for device in _devices())


def _loads_at_boot() -> bool:
    if files.read(UNIT) != _UNIT_TEXT:
        return False
    return run(["systemctl", "is-enabled", UNIT.name], check=False).stdout.strip() == "enabled"


def _modprobe(*options: str) -> str:
    """Returns its complaint, if it has failed."""
    done = run(["modprobe", *options, *_ARGUMENTS], check=False)
    if not done.returncode:
        return ""
    return done.stderr.strip().partition("\n")[0].rstrip(".") or "modprobe failed"
