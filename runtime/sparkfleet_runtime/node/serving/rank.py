"""This node's engine process."""

import os
import pwd
from contextlib import suppress
from pathlib import Path

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.machine import Activity
from sparkfleet_runtime.node.process import run
from sparkfleet_runtime.node.serving import units

_COMPILERS = {
    "cc1",
    "cc1plus",
    "cicc",
    "cudafe++",
    "ld",
    "ninja",
    "nvcc",
    "nvlink",
    "ptxas",
    "ptxas-blackwell",
}
_HALTED = ("T", "t", "D")  # states in /proc/PID/stat


def start() -> None:
    run(["systemctl", "restart", units.SERVE])


def pid() -> int:
    """It is 0 if the rank does not run."""
    return int(units.show(units.SERVE, "MainPID")["MainPID"])


def stop() -> None:
    """Returns only once it has ended. A node that was never deployed lacks the unit, and has no rank."""
    if units.installed()[units.SERVE]:
        run(["systemctl", "stop", units.SERVE])


def is_running(pid: int) -> bool:
    return units.SERVE in (files.read(f"/proc/{pid}/cgroup") or "")


def how_it_ended() -> str:
    shown = units.show(units.SERVE, "ExecMainCode", "ExecMainStatus", "Result")
    if shown["Result"] == "oom-kill":
        return "ran out of memory"
    # After an exit with status 0, systemd has forgotten the code.
    how = "was ended by signal" if shown["ExecMainCode"] in ("2", "3") else "exited with status"
    return f"{how} {shown['ExecMainStatus']}"


def activity() -> Activity:
    uid = pwd.getpwnam(USER).pw_uid
    found = Activity(halted=False, cpu_ticks=0, compiler=False)
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended meanwhile.
            if folder.stat().st_uid == uid:
                _add_process(found, folder)
    return found


def _add_process(found: Activity, folder: Path) -> None:
    # The name stands in brackets, and may hold spaces and brackets itself.
    start, _, rest = (folder / "stat").read_text(errors="replace").rpartition(") ")
    fields = rest.split()
    if start.partition("(")[2] in _COMPILERS and fields[0] != "T":
        found["compiler"] = True
    if is_running(int(folder.name)):
        found["halted"] = found["halted"] or fields[0] in _HALTED
        found["cpu_ticks"] += int(fields[11]) + int(fields[12])


def cache_times(layout: Layout) -> list[float]:
    """When each folder of the kernel caches was last written."""
    times = []
    for folder, _, _ in os.walk(layout.cache):
        with suppress(OSError):
            times.append(os.stat(folder).st_mtime)
    return times


def journal(since: float, until: float | None) -> str:
    options = [f"--unit={units.SERVE}", f"--since=@{since:.6f}", "--lines=3000", "--output=cat", "--quiet"]
    if until is not None:
        options.append(f"--until=@{until:.6f}")
    run(["journalctl", "--sync"], check=False)
    return run(["journalctl", *options], check=False).stdout
