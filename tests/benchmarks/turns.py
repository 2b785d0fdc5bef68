"""Runs a benchmark's launches in a process each. They start side by side, and measure one at a time."""

import fcntl
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.gpu.launches import PROJECT

# Shared by all benchmarks, so that they too can be started together.
_LOCK = Path(tempfile.gettempdir(), f"sparkfleet-benchmark-{os.getuid()}.lock")


@contextmanager
def run_launches(module, launches, arguments=(), wrapper=lambda launch: []):
    """Gives the folder in which each `python -m module --launch NAME` has left NAME.json."""
    paths = [str(PROJECT), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        processes = {}
        for launch in launches:
            command = [*wrapper(launch), sys.executable, "-m", module, "--launch", launch, *arguments]
            with open(folder / f"{launch}.log", "w") as log:
                processes[launch] = subprocess.Popen(
                    command, cwd=folder, env=variables, stdout=log, stderr=log
                )
        for process in processes.values():
            process.wait()
        for launch in launches:
            if not (folder / f"{launch}.json").exists():
                log = (folder / f"{launch}.log").read_text(errors="replace")
                sys.exit(
                    f"{log[-8000:]}\nThe launch {launch} failed. It needs vLLM and about 16 GiB of a GPU."
                )
        yield folder


def take_turn(launch, start, measure):
    """In a launch's process: `measure(start())`, with the GPU to itself for the second."""
    with open(_LOCK, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        started = start()
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        Path(f"{launch}.json").write_text(json.dumps(measure(started)))
        # vLLM's shutdown would wait for the ranks that do not exist.
        os._exit(0)
