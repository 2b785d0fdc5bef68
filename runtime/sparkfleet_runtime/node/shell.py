"""Commands and files, for the roles that owners write."""

import os
import pwd
import stat
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import disk, files, process
from sparkfleet_runtime.node.layout import Layout

LARGEST = 16 << 20  # A file, or a command's output, travels in one message.


class Outcome(TypedDict):
    returncode: int
    stdout: str
    stderr: str


class File(TypedDict):
    content: bytes
    mode: int


def run(
    layout: Layout, argv: list[str], input: str | None, env: dict[str, str], user: str | None, timeout: float
) -> Outcome:
    if user:
        env = {"HOME": _home_of(user), "USER": user, "LOGNAME": user, **env}
    done = process.run(argv, input=input, env=env, user=user, timeout=timeout, check=False)
    if len(done.stdout) + len(done.stderr) > LARGEST:
        raise SparkfleetError(f"{argv[0]} printed more than 16 MiB. Send its output to a file.")
    return Outcome(returncode=done.returncode, stdout=done.stdout, stderr=done.stderr)


def read(layout: Layout, path: str) -> File | None:
    found = _regular_file(path)
    if not found:
        return None
    with open(path, "rb") as file:
        content = file.read(LARGEST + 1)
    if len(content) > LARGEST:
        raise SparkfleetError(f"{path} is larger than 16 MiB. Look at it with a command, such as sha256sum.")
    return File(content=content, mode=stat.S_IMODE(found.st_mode))


def write(layout: Layout, path: str, content: bytes, mode: int | None, is_secret: bool) -> None:
    """An existing file keeps its owner, and a link stays a link."""
    old = _regular_file(path)
    if mode is None:
        mode = default_mode(stat.S_IMODE(old.st_mode) if old else None, is_secret)
    with files.replacing(Path(os.path.realpath(path))) as draft:
        disk.create(draft, content, 0o600, None)
        if old:
            os.chown(draft, old.st_uid, old.st_gid)
        os.chmod(draft, mode)


def default_mode(old: int | None, is_secret: bool) -> int:
    """A file keeps its mode, unless that would let everybody read a secret."""
    mode = 0o644 if old is None else old
    return 0o600 if is_secret and mode & stat.S_IROTH else mode


def _regular_file(path: str) -> os.stat_result | None:
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(found.st_mode):
        raise SparkfleetError(f"{path} is a folder, a pipe or a device. Name a file, or use a command.")
    return found


def _home_of(user: str) -> str:
    try:
        return pwd.getpwnam(user).pw_dir
    except KeyError:
        raise SparkfleetError(f"there is no user {user}. Name another, or add it with useradd.") from None
