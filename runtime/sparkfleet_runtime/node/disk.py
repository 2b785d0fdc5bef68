"""The steps from which safe reads and writes of small files are made. None is safe by itself."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_POLL_SECONDS = 0.1


def read(path: Path) -> bytes:
    return path.read_bytes()


def create(path: Path, data: bytes, mode: int, group: str | None) -> None:
    """Makes a new file, which is never more open than `mode`. A power cut may lose it until it is flushed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with open(descriptor, "wb") as file:
        file.write(data)
    if group:
        shutil.chown(path, group=group)
    os.chmod(path, mode)


def flush(path: Path) -> None:
    """Waits until a file's content, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename(old: Path, new: Path) -> None:
    os.replace(old, new)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)


def version(path: Path) -> int | None:
    """Differs after each write. It is None if there is no such file."""
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None


def await_change(path: Path, known: int | None, seconds: float) -> None:
    """Sleeps for that long, or until the file's version is no longer the known one."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and version(path) == known:
        time.sleep(_POLL_SECONDS)


def free_bytes(folder: Path) -> int:
    """What a user other than root may still write."""
    return shutil.disk_usage(folder).free


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits until no other process or thread is in a block on the same path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
