"""The unit `sparkfleet-fusions`: waits for room, builds, and ends at once when the room is needed.

Ending is how it gives way. systemd then kills the compilers, and starts it again to wait.
"""

import os
import sys
import threading
import time
import traceback
from typing import NoReturn

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import fusions, gauge, masking, process
from sparkfleet_runtime.node.builds.compilers import GIB
from sparkfleet_runtime.node.builds.job import Job
from sparkfleet_runtime.node.fusions import Outcome
from sparkfleet_runtime.node.fusions_build import order, progress, room, steps, unit
from sparkfleet_runtime.node.fusions_build.order import Work
from sparkfleet_runtime.node.fusions_build.progress import Notes
from sparkfleet_runtime.node.fusions_build.room import Neighbours
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.wording import amount

# Each kill halves the jobs, so the last attempts run with one even on 20 cores.
_MOST_KILLS = 6
_WATCH_SECONDS = 0.25


def main(layout: Layout, arguments: list[str]) -> None:
    work = order.read(layout)
    if not work:
        return
    os.environ.update(work["inherited"])
    process.listeners.append(_log)
    # This also frees the page cache of the attempt before, which on a Spark counts against the GPU.
    unit.cap_memory(unit.IDLE_BYTES)
    notes = progress.load()
    if notes["working"]:
        notes["kills"] += 1
        notes["working"] = False
    if notes["kills"] >= _MOST_KILLS:
        _fail(layout, work, _killed_too_often(notes))
        return
    job_bytes = int(work["job_gib"] * GIB)
    needed = job_bytes if steps.has_to_compile(layout, work) else min(job_bytes, 2 * GIB)
    neighbours = _await_room(layout, notes, needed)
    cap = max(room.spare(), needed)
    unit.cap_memory(cap)
    fitting = min(cap // job_bytes, len(os.sched_getaffinity(0)))
    jobs = max(fitting >> notes["kills"], 1)
    job = steps.job_for(layout, work)
    notes.update({"waiting_for": None, "log": str(job.log), "working": True})
    progress.save(notes)
    job.say(f"Beginning within {amount(cap)} of memory")
    builder = threading.Thread(target=_build, args=(job, work, jobs), daemon=True)
    builder.start()
    _watch(layout, builder, notes, cap, neighbours)


def _await_room(layout: Layout, notes: Notes, needed: int) -> Neighbours:
    """Returns those beside which there is room."""
    while True:
        neighbours = room.neighbours()
        awaited = room.awaited(layout, needed)
        if not awaited:
            return neighbours
        if awaited != notes["waiting_for"]:
            print(f"Waiting for {awaited}")
            notes["waiting_for"] = awaited
            progress.save(notes)
        time.sleep(1)


def _watch(layout: Layout, builder: threading.Thread, notes: Notes, cap: int, before: Neighbours) -> None:
    while builder.is_alive():
        if room.must_give_way(layout, before):
            notes["working"] = False
            progress.save(notes)
            _start_again("Giving way")
        if room.is_over(cap):
            _start_again("Memory has run short")
        builder.join(_WATCH_SECONDS)


def _build(job: Job, work: Work, jobs: int) -> None:
    try:
        steps.build_and_adopt(job, work, jobs)
    except steps.Killed:
        _start_again("A compiler was killed")
    except (SparkfleetError, OSError) as error:
        _fail(job.layout, work, str(error))
    except Exception:
        _fail(job.layout, work, f"a bug in sparkfleet; please report it.\n{traceback.format_exc()}")
    else:
        unit.close(job.layout)


def _fail(layout: Layout, work: Work, reason: str) -> None:
    secrets = masking.in_variables({**os.environ, **work["order"]["env"]})
    reason = masking.masked(reason, secrets)
    print(reason, file=sys.stderr)
    fusions.remember(layout, Outcome(inputs=work["inputs"], state="failed", reason=reason, speed_ratio=None))
    unit.close(layout)


def _killed_too_often(notes: Notes) -> str:
    return (
        f"It was killed {notes['kills']} times, most likely for lack of memory: {amount(room.spare())} is "
        f"spare. Run deploys/stop.py and then deploys/provision.py. Its log is {notes['log']}."
    )


def _start_again(reason: str) -> NoReturn:
    print(reason, flush=True)
    os._exit(unit.AGAIN)


def _log(text: str) -> None:
    """A gauge comes each second, and the build's own log has all that it says."""
    if not text.endswith(gauge.END):
        print(text)
