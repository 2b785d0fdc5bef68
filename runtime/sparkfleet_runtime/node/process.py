"""Running programs on a node, and telling the controller how it goes."""

import os
import pwd
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sparkfleet_runtime.errors import SparkfleetError

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MISSING, TIMED_OUT = 127, 124
# Every node has this one, unlike the login's. We read what programs print, so none may translate it.
LOCALE = {"LC_ALL": "C.UTF-8", "LANGUAGE": ""}
_CAUSE = re.compile(r"([\w.]*(Error|Exception):|NCCL WARN) .*")
_HARMLESS = re.compile(r"\b(DEBUG|INFO|WARNING)\b")

listeners: list[Callable[[str], None]] = []


def progress(text: str) -> None:
    for listener in listeners:
        listener(text)


def run(
    argv: Sequence[str | Path],
    *,
    timeout: float | None = 60,
    input: str | None = None,
    env: Mapping[str, str] | None = None,
    check: bool = True,
    user: str | None = None,
    survive: bool = False,
) -> subprocess.CompletedProcess[str]:
    """`survive` lets the program finish when the controller goes away, as dpkg must."""
    words = [str(word) for word in argv]
    variables = {**os.environ, "PATH": SYSTEM_PATH, **LOCALE, **(env or {})}
    # Files rather than pipes: a hung nvidia-smi cannot be killed, and a survivor must not get SIGPIPE.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        stdin.write((input or "").encode())
        stdin.seek(0)
        try:
            streams: dict[str, Any] = {"stdin": stdin, "stdout": out, "stderr": err}
            child = subprocess.Popen(
                words, env=variables, cwd="/", start_new_session=survive, **streams, **_identity(user)
            )
            code = child.wait(timeout)
        except (FileNotFoundError, PermissionError) as error:
            code = MISSING
            err.write(f"{error.strerror}".encode())
        except subprocess.TimeoutExpired:
            child.kill()
            code = TIMED_OUT
            err.write(f"\nno answer in {timeout} s".encode())
        out.seek(0)
        err.seek(0)
        done = subprocess.CompletedProcess(
            words, code, *(f.read().decode(errors="replace") for f in (out, err))
        )
    if check and code:
        raise SparkfleetError(f"{Path(words[0]).name} failed:{tail(done.stderr or done.stdout)}")
    return done


def tail(text: str, lines: int = 15) -> str:
    """The end of a log, indented, to follow a message."""
    return "".join(f"\n    {line[:400]}" for line in text.strip().splitlines()[-lines:])


def essentials(lines: Sequence[str], last: int) -> list[str]:
    """An engine's first errors and its last lines, since vLLM's shutdown buries the cause."""
    first = list(dict.fromkeys(errors_in(lines[:-last], _CAUSE)))[:5]
    return [*first, *["..."] * bool(first), *lines[-last:]]


def errors_in(lines: Sequence[str], error: re.Pattern[str]) -> list[str]:
    """Without those that a warning only quotes, since the engine has carried on after them."""
    found = filter(None, map(error.search, lines))
    return [match[0] for match in found if not _HARMLESS.search(match.string, 0, match.start())]


def _identity(user: str | None) -> dict[str, Any]:
    if user is None:
        return {}
    account = pwd.getpwnam(user)
    groups = os.getgrouplist(user, account.pw_gid)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}
