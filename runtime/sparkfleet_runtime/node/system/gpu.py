"""What the GPU says of itself, and who uses it."""

import re
import subprocess
from pathlib import Path
from typing import Literal, TypedDict

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import MISSING, TIMED_OUT, run
from sparkfleet_runtime.node.system import facts
from sparkfleet_runtime.node.system.ports import is_ours

SECONDS = 20
_DESKTOP = "gnome-"  # whose remote desktop encodes with CUDA
# A hung nvidia-smi cannot be killed, so one is all that a deploy leaves behind.
_hung: list[subprocess.CompletedProcess[str]] = []


class Gpu(TypedDict):
    state: Literal["ok", "missing", "hung", "failed"]  # of nvidia-smi
    error: str
    name: str
    capability: str
    driver: str


class Usage(TypedDict):
    total: int
    available: int
    ours: int | None  # what our own processes hold; None if the driver does not say
    others: list[str]  # that compute on the GPU


def identify() -> Gpu:
    done = _ask("--query-gpu=name,compute_cap,driver_version")
    if not done.returncode and (rows := _rows(done.stdout)):
        name, capability, driver = rows[0]
        return Gpu(state="ok", error="", name=name, capability=capability, driver=driver)
    said = (done.stdout + done.stderr).strip().partition("\n")[0][:200].rstrip(". ")
    gpu = Gpu(state="failed", error=said or "no GPU", name="", capability="", driver="")
    if done.returncode in (MISSING, TIMED_OUT):
        gpu["state"] = "missing" if done.returncode == MISSING else "hung"
    return gpu


def usage(layout: Layout, device: str) -> Usage:
    """Memory is unified, and nvidia-smi's totals are [N/A]. A desktop draws, and does not count as a user."""
    done = _ask("--query-compute-apps=pid,used_memory,process_name") if device == "cuda" else None
    rows = _rows(done.stdout) if done and not done.returncode else []
    own, memory = _own_processes(), facts.meminfo()
    mebibytes = [size for pid, size, _ in rows if pid in own]
    others = {pid: Path(name).name for pid, _, name in rows if pid not in own}
    known = all(size.isdigit() for size in mebibytes)
    return Usage(
        total=memory["MemTotal"],
        available=memory["MemAvailable"],
        ours=sum(own.values()) + (sum(map(int, mebibytes)) << 20) if known else None,
        others=[f"{name} (pid {pid})" for pid, name in others.items() if not name.startswith(_DESKTOP)],
    )


def _ask(query: str) -> subprocess.CompletedProcess[str]:
    if _hung:
        return _hung[0]
    done = run(["nvidia-smi", query, "--format=csv,noheader,nounits"], timeout=SECONDS, check=False)
    if done.returncode == TIMED_OUT:
        _hung.append(done)
    return done


def _rows(text: str) -> list[list[str]]:
    """Of three fields. The last may hold commas, and warnings come among the rows."""
    rows = ([field.strip() for field in line.split(",", 2)] for line in text.splitlines())
    return [row for row in rows if len(row) == 3 and not row[0].upper().startswith("WARNING")]


def _own_processes() -> dict[str, int]:
    """Each one's memory outside the GPU and the page cache, by process id."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        if is_ours(folder.name):
            sizes = re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+)", files.read(folder / "status") or "", re.M)
            found[folder.name] = sum(map(int, sizes)) << 10
    return found
