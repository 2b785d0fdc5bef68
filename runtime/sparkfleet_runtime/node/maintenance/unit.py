"""The unit in which an update runs, so that it outlives the connection and sets the holds again.

It is enabled while it exists. So after a power cut the next boot finishes what dpkg had begun.
"""

import sys
import time
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files, records
from sparkfleet_runtime.node.layout import RUN, Layout
from sparkfleet_runtime.node.maintenance.firmware import Device
from sparkfleet_runtime.node.maintenance.packages import Forecast
from sparkfleet_runtime.node.process import progress, run
from sparkfleet_runtime.node.system import apt, before

FORMAT = 1
NAME = "sparkfleet-maintenance.service"
FILE = Path("/etc/systemd/system", NAME)
ORDER = before.FOLDER / "maintenance.json"
# A copy of its own, since a host may have no root yet, or an older agent.
CODE = before.FOLDER / "maintenance.pyz"
# The boot removes both. An order runs only in the boot that it was given in.
IS_DUE = RUN / "maintenance-due"
RESULT = RUN / "maintenance-result.json"
_TEXT = """\
[Unit]
Description=Updates this host for sparkfleet, and holds its driver and kernel again

[Service]
Type=exec
ExecStart={python} {code} / maintenance.worker update
ExecStopPost={python} {code} / maintenance.worker finish
# A shutdown waits for dpkg, which gets no signal.
KillMode=mixed
TimeoutStopSec=30min

[Install]
WantedBy=multi-user.target
"""
_PROGRESS_SECONDS = 5


class Order(TypedDict):
    packages: Forecast
    firmware: list[Device]
    hold: bool  # whether the driver's and the kernel's packages are to be held afterwards


class Result(TypedDict):
    error: str
    firmware_error: str  # which leaves the host able to serve


def update(layout: Layout, order: Order, code: bytes) -> Result:
    wait(layout)
    files.write(CODE, code)
    # The holds that an earlier order has lifted are still ours to set.
    if earlier := records.read_or_none(ORDER, FORMAT):
        order["packages"]["lift"] = sorted({*order["packages"]["lift"], *earlier["packages"]["lift"]})
    records.write(ORDER, {"format": FORMAT, **order})
    RESULT.unlink(missing_ok=True)
    files.write(IS_DUE, "")
    files.write(FILE, _TEXT.format(python=sys.executable, code=CODE))
    run(["systemctl", "enable", NAME])
    run(["sync", "--file-system", FILE], timeout=None)
    run(["systemctl", "start", NAME])
    _follow(order["packages"])
    result: Result | None = records.read_or_none(RESULT, FORMAT)
    if result is None or ORDER.exists():
        raise SparkfleetError(f"the update was cut short. See `journalctl -u {NAME}` there.")
    return result


def wait(layout: Layout) -> None:
    """Returns when the update of an earlier run has ended, if one is still going."""
    if is_running():
        progress("Waiting for the update that an earlier run began")
    while is_running():
        time.sleep(0.5)


def is_running() -> bool:
    if not FILE.exists():
        return False
    # While systemd updates itself it gives no answer.
    state = run(["systemctl", "is-active", NAME], check=False).stdout.strip()
    return state not in ("inactive", "failed")


def remove() -> None:
    run(["systemctl", "disable", "--no-reload", NAME], check=False)
    for path in (ORDER, CODE, FILE):
        path.unlink(missing_ok=True)


def _follow(planned: Forecast) -> None:
    wanted = {update["name"]: update["new"] for update in planned["updates"] if update["new"]}
    next_line = time.monotonic() + _PROGRESS_SECONDS
    while is_running():
        time.sleep(0.3)
        if wanted and time.monotonic() > next_line:
            done = len(wanted.items() & apt.versions(list(wanted)).items())
            progress(f"Updating packages: {done} of {len(wanted)}\r")
            next_line = time.monotonic() + _PROGRESS_SECONDS
