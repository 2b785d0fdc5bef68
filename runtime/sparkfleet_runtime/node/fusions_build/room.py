"""Whether the build may run just now. On a Spark its memory is also the model's."""

import json
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sparkfleet_runtime.node import disk, files, lock
from sparkfleet_runtime.node.builds.compilers import GIB, free_memory
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import network, report, units
from sparkfleet_runtime.node.serving.launch import taken_up
from sparkfleet_runtime.wording import amount

RESERVE = 4 * GIB  # stays free for a model's long prompts
_LEAST_DISK = 2 * GIB


@dataclass(frozen=True)
class Neighbours:
    """Those whose coming changes how much memory is spare."""

    rank_pid: int | None  # It is 0 while the watchdog is starting one.
    last_deploy: str | None  # The lock keeps its holder's record after the deploy has ended.


def neighbours() -> Neighbours:
    return Neighbours(rank_pid=report.load(disk)["pid"], last_deploy=files.read(lock.PATH))


def spare() -> int:
    return max(free_memory() - RESERVE, 0)


def awaited(layout: Layout, needed: int) -> str | None:
    """What the build has to wait for before it starts, if anything."""
    if is_deploying():
        return "a deploy to end"
    if _is_rank_starting(layout):
        return "the model to start"
    # Twice what stops it, or it would start and stop in turns.
    if shutil.disk_usage(layout.root).free < 2 * _LEAST_DISK:
        return f"{amount(2 * _LEAST_DISK)} to be free under {layout.root}. Make room"
    if spare() < needed:
        return (
            f"{amount(needed)} of memory beside a reserve of {amount(RESERVE)}. "
            "Run deploys/stop.py, or lower sparkfleet_build_job_gib"
        )
    return None


def must_give_way(layout: Layout, before: Neighbours) -> bool:
    """`before` is from when the spare memory was measured."""
    now = neighbours()
    if now.rank_pid not in (None, before.rank_pid):
        return True
    # A short deploy, such as stop.py, can begin and end between two looks.
    if now.last_deploy != before.last_deploy:
        return True
    return is_deploying() or shutil.disk_usage(layout.root).free < _LEAST_DISK


def is_over(cap: int) -> bool:
    """The kernel holds the cap only where it has the memory controller, and knows nothing of the model."""
    return free_memory() < RESERVE // 2 or _own_memory() > cap


def is_deploying() -> bool:
    """Goes by the holder's record, since even a brief try of the lock would stand in a deploy's way."""
    try:
        holder = json.loads(files.read(lock.PATH) or "")
        age = time.time() - lock.PATH.stat().st_mtime
    except (OSError, ValueError):
        return False
    return abs(age) < lock.STALE_SECONDS and Path(f"/proc/{holder['pid']}").exists()


def _is_rank_starting(layout: Layout) -> bool:
    """Until the model serves, what is free says nothing of what will be. Only rank 0 knows when it does."""
    own = report.load(disk)
    if own["pid"] is None:
        return False
    if own["rank"] == 0:
        return own["phase"] != "serving"
    running = taken_up(units.layout_in_use(layout), disk)
    if not running:
        return True
    launch = running[0]
    [head] = network.ask(launch["addresses"][:1], launch["watch_port"], "/report")
    return not head or report.parse(head)["phase"] != "serving"


def _own_memory() -> int:
    """Outside the page cache. systemd gives the unit a session, which its compilers stay in."""
    session, total = os.getsid(0), 0
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getsid(int(folder.name)) == session:
                size = re.search(r"^RssAnon:\s*(\d+)", files.read(folder / "status") or "", re.MULTILINE)
                total += int(size[1]) << 10 if size else 0
    return total
