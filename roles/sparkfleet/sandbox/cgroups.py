"""Control groups, which hold each host's processes: stopping a host needs no record of process ids."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

from sparkfleet.sandbox.machine import Word, as_root
from sparkfleet_runtime.errors import SparkfleetError

_ROOT = Path("/sys/fs/cgroup")
_STOP_TIMEOUT_S = 60


def folders(group: str) -> list[Path]:
    """The group's folder in each hierarchy that systemd uses: one under cgroup v2, two under hybrid."""
    if (_ROOT / "cgroup.controllers").exists():
        return [_ROOT / group]
    return [_ROOT / name / group for name in ("unified", "systemd") if (_ROOT / name).is_dir()]


def processes(group: str) -> set[int]:
    found: set[int] = set()
    for folder in folders(group):
        # A running systemd removes subgroups as we read.
        with suppress(OSError):
            for members in folder.rglob("cgroup.procs"):
                with suppress(OSError):
                    found.update(map(int, members.read_text().split()))
    return found - {0}


def inside(group: str, *argv: Word) -> list[Word]:
    """A command line for root that joins the group before anything else, so that `destroy` ends all of it."""
    join = (
        'while [ "$1" != -- ]; do mkdir -p "$1"; echo $$ > "$1/cgroup.procs"; shift; done; shift; exec "$@"'
    )
    return ["sh", "-ec", join, "-", *folders(group), "--", *argv]


def destroy(group: str) -> None:
    """Kills the group's processes and removes it. Repeats, since a host may be starting meanwhile."""
    deadline = time.monotonic() + _STOP_TIMEOUT_S
    while present := [folder for folder in folders(group) if folder.exists()]:
        if time.monotonic() > deadline:
            raise SparkfleetError(f"Processes in {present[0]} do not end. Run `sandbox down` again later.")
        if members := processes(group):
            subprocess.run(
                as_root("sh", "-c", 'kill -KILL "$@"', "-", *map(str, members)), capture_output=True
            )
            time.sleep(0.05)
        else:
            subprocess.run(as_root("find", *present, "-depth", "-type", "d", "-delete"), capture_output=True)
