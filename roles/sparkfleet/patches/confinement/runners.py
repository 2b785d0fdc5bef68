"""The ways to run a job: confined on Linux, confined on macOS, and unconfined."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import sparkfleet
import sparkfleet_runtime
from sparkfleet.patches.confinement import landlock, seatbelt
from sparkfleet.patches.confinement.job import Ending, Job, Unavailable
from sparkfleet_runtime.errors import SparkfleetError

_START_SUPERVISOR = (
    "import sys; sys.path += sys.argv[1:]; from sparkfleet.patches.confinement.supervisor import main; main()"
)


def run_confined(job: Job) -> Ending:
    """Raises Unavailable, before anything has run, where the system offers no confinement."""
    if sys.platform == "linux":
        return _supervise(job)
    if sys.platform == "darwin":
        return _run([*seatbelt.prefix(job), *job.command], job)
    raise Unavailable(f"sparkfleet knows no confinement for {sys.platform}")


def run_unconfined(job: Job) -> Ending:
    return _run(job.command, job)


def _supervise(job: Job) -> Ending:
    request = json.dumps({"job": asdict(job), "abi": landlock.abi()})
    folders = [str(Path(package.__path__[0]).parent) for package in (sparkfleet, sparkfleet_runtime)]
    # The job's environment must not reach the supervisor, which is not confined.
    env = {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-B", "-X", "utf8", "-c", _START_SUPERVISOR, *folders],
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as supervisor:
        assert supervisor.stdin and supervisor.stdout
        # Its input stays open: when that ends, because this process has, the supervisor kills the job.
        supervisor.stdin.write(request.encode() + b"\n")
        supervisor.stdin.flush()
        reply = supervisor.stdout.read()
    if supervisor.returncode:
        raise SparkfleetError(f"The script's supervisor ended with {supervisor.returncode}. Try again.")
    answer = json.loads(reply)
    if "unavailable" in answer:
        raise Unavailable(answer["unavailable"])
    return Ending(**answer)


def _run(command: list[str], job: Job) -> Ending:
    with open(job.output, "ab") as output:
        process = subprocess.Popen(
            command,
            cwd=job.cwd,
            env=job.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return Ending(process.wait(job.time_limit))
    except subprocess.TimeoutExpired:
        return Ending(None)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
