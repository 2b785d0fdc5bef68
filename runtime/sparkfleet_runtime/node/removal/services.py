"""Our units, and the firewall that they load."""

import shutil
import socket
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node.checks import unit as check_unit
from sparkfleet_runtime.node.fusions_build import unit as fusions_unit
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.maintenance import unit as maintenance
from sparkfleet_runtime.node.monitoring import setup as monitoring
from sparkfleet_runtime.node.process import run
from sparkfleet_runtime.node.removal import erasing
from sparkfleet_runtime.node.serving import firewall, notifier, units
from sparkfleet_runtime.node.system import root

FOLDER = Path("/etc/systemd/system")
# The watchdog comes first, or it would start the rank again.
_UNITS = (units.WATCH, units.SERVE, fusions_unit.UNIT, monitoring.UNIT, maintenance.NAME)
_CONNECT_SECONDS = 5
_RUNTIME_SETTINGS = Path("/run/systemd/system.control")


class ServicesSurvey(TypedDict):
    units: list[str]
    has_firewall: bool
    is_updating: bool  # whether an update runs dpkg, or has yet to set the owner's holds again
    drop_ins: list[str]  # which the user wrote for our units


def survey() -> ServicesSurvey:
    return ServicesSurvey(
        units=[name for name in _UNITS if _files(name)],
        has_firewall=not run(["nft", "list", "table", "inet", "sparkfleet"], check=False).returncode,
        is_updating=maintenance.is_running() or maintenance.ORDER.exists(),
        drop_ins=[str(path) for name in _UNITS for path in sorted(FOLDER.glob(f"{name}.d/*"))],
    )


def reaches_any(layout: Layout, addresses: list[str], port: int) -> bool:
    """A refusal counts too, since a rank may work on while its watchdog is down."""
    for address in addresses:
        try:
            socket.create_connection((address, port), _CONNECT_SECONDS).close()
        except ConnectionRefusedError:
            return True
        except OSError:
            continue
        return True
    return False


def silence(layout: Layout) -> None:
    """A watchdog that outlasts its peers would otherwise report an outage to the user's command."""
    if root.is_ours(layout):
        notifier.command_file(layout).unlink(missing_ok=True)


def stop(layout: Layout) -> None:
    """It writes nothing, so it works on a full disk. No boot starts them again."""
    for name in _UNITS:
        for link in _links(name):
            link.unlink()
    for name in (*_UNITS, check_unit.UNIT):
        if units.show(name, "ActiveState")["ActiveState"] != "inactive":
            run(["systemctl", "stop", name], timeout=180)


def delete(layout: Layout) -> None:
    firewall.unload()
    for name in _UNITS:
        shutil.rmtree(_RUNTIME_SETTINGS / f"{name}.d", ignore_errors=True)
        delete_unit(name)
    run(["systemctl", "daemon-reload"])


def delete_unit(name: str) -> None:
    run(["systemctl", "reset-failed", name], check=False)
    for path in _files(name):
        path.unlink()


def _files(name: str) -> list[Path]:
    return [*_links(name), *erasing.with_drafts([FOLDER / name])]


def _links(name: str) -> list[Path]:
    return erasing.with_drafts(folder / name for folder in FOLDER.glob("*.wants"))
