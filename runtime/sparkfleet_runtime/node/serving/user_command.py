"""Runs the user's shell text without privileges. It may hold a token, so it is on no command line."""

import os
import pwd
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import process

LIMIT_SECONDS = 30
_USER = "nobody"
_SHELL = "/bin/bash"


def run(command: str, variables: Mapping[str, str], limit: float = LIMIT_SECONDS) -> None:
    """Its output is dropped, since a program that fails may repeat any part of the token."""
    account = pwd.getpwnam(_USER)
    with tempfile.TemporaryFile() as script:
        script.write(_script(command).encode())
        script.seek(0)
        shell = subprocess.Popen(
            [_SHELL, "-s"],
            stdin=script,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": process.SYSTEM_PATH, "HOME": account.pw_dir, **process.LOCALE, **variables},
            cwd="/",
            user=account.pw_uid,
            group=account.pw_gid,
            extra_groups=[],
            start_new_session=True,
        )
    try:
        status = shell.wait(limit)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
        raise SparkfleetError(f"it was killed after {limit:g} s") from None
    if status == process.MISSING:
        raise SparkfleetError(f"it exited with status {status}, as when a program is not installed")
    if status:
        raise SparkfleetError(f"it exited with status {status}")


def is_valid(command: str) -> bool:
    """Whether bash can parse it. Nothing is run."""
    return not process.run([_SHELL, "-n"], input=_script(command), check=False).returncode


def _script(command: str) -> str:
    """bash reads the whole group before it runs any of it, so no program can take the rest for its input."""
    return f"{{ {command}\n\n}} </dev/null\n"
