"""This node's engine process."""

import os
import pwd
import time
from contextlib import suppress
from pathlib import Path

from sparkfleet_runtime.node import files, masking, state
from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.process import essentials, run
from sparkfleet_runtime.node.serving import api, report, units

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
_CACHE_FRESH_SECONDS = 10
_LAST_LINES = 20


def start() -> int:
    """Returns its process id, which is 0 if it has ended already."""
    api.DRAIN_FILE.unlink(missing_ok=True)
    run(["systemctl", "restart", units.SERVE], check=False)
    return int(units.show(units.SERVE, "MainPID")["MainPID"])


def stop(layout: Layout) -> None:
    run(["systemctl", "stop", units.SERVE], check=False)


def is_running(pid: int) -> bool:
    return units.SERVE in (files.read(f"/proc/{pid}/cgroup") or "")


def how_it_ended() -> str:
    shown = units.show(units.SERVE, "ExecMainCode", "ExecMainStatus", "Result")
    if shown["Result"] == "oom-kill":
        return "ran out of memory"
    how = "exited with status" if shown["ExecMainCode"] == "1" else "was ended by signal"
    return f"{how} {shown['ExecMainStatus']}"


def is_compiling(layout: Layout) -> bool:
    """A compiler runs, or one inside the engine, as Triton's is, has just written to a cache."""
    uid = pwd.getpwnam(USER).pw_uid
    for name in Path("/proc").glob("[0-9]*/comm"):
        with suppress(OSError):
            if name.parent.stat().st_uid == uid and name.read_text().strip() in _COMPILERS:
                return True
    since = time.time() - _CACHE_FRESH_SECONDS
    for folder, _, _ in os.walk(layout.cache):
        with suppress(OSError):
            if os.stat(folder).st_mtime > since:
                return True
    return False


def log(layout: Layout) -> list[str]:
    """Returns the lines that the rank has logged since its last start."""
    since = report.load().started
    options = [f"--unit={units.SERVE}", f"--since=@{since:.6f}", "--lines=3000", "--output=cat", "--quiet"]
    run(["journalctl", "--sync"], check=False)
    text = run(["journalctl", *options], check=False).stdout
    return essentials(masking.masked(text, _secrets(layout)).splitlines(), _LAST_LINES)


def _secrets(layout: Layout) -> list[str]:
    """An engine may print its environment. They are masked here, before a line is cut short."""
    stored = state.read(layout)
    found = [files.read(api.key_file(layout)) or ""]
    for deployment in filter(None, (stored["trial"], stored["current"], stored["previous"])):
        found += masking.in_variables(deployment["env"])
        found += masking.in_arguments(deployment["args"])
    return found
