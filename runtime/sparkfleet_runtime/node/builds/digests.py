"""Hashes of the files in environments. Environments share files, and each file is read once."""

import hashlib
import os
import stat
import subprocess
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sparkfleet_runtime.node import files, gauge
from sparkfleet_runtime.node.process import SYSTEM_PATH

_HASHERS = 8
_PARTS = ("venv", "sources")
_LARGE = 1 << 20
_known: dict[tuple[int, int, str], str] = {}


def stamp(status: os.stat_result) -> str:
    """Moves with every write: a program can set the mtime back, but not the ctime."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def fingerprint(folder: Path) -> str:
    """Moves when any file is written, added or removed. `find` needs less than half the time of `scan`."""
    parts = [part for part in _PARTS if (folder / part).is_dir()]
    argv = ["find", *parts, "-printf", "%C@\n"]
    times = subprocess.run(argv, cwd=folder, env={"PATH": SYSTEM_PATH}, capture_output=True).stdout
    return hashlib.sha256(times).hexdigest() if times else ""


def scan(folder: Path) -> dict[str, str]:
    """The stamp of every file and link in an environment."""
    return {path: stamp(status) for path, status in walk(folder)}


def walk(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yields every file and link. Paths are strings, since `Path` is slow for fifty thousand."""
    pending = [part for part in _PARTS if (folder / part).is_dir()]
    while pending:
        inside = pending.pop()
        with os.scandir(f"{folder}/{inside}") as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{inside}/{entry.name}")
                else:
                    yield f"{inside}/{entry.name}", entry.stat(follow_symlinks=False)


def of(folder: Path, paths: Collection[str]) -> dict[str, str | None]:
    """Each file's sha256, or a link's target after an arrow. None where there is neither."""
    listed = list(paths)

    tally = gauge.Tally(len(listed), "files")

    def hash_share(start: int) -> dict[str, str | None]:
        share = {}
        for path in listed[start::_HASHERS]:
            share[path] = _digest(f"{folder}/{path}")
            tally.add(1)
        return share

    found: dict[str, str | None] = {}
    with gauge.showing("Hashing the environment", tally.text), ThreadPoolExecutor(_HASHERS) as pool:
        for share in pool.map(hash_share, range(min(_HASHERS, len(listed)))):
            found |= share
    return found


def _digest(path: str) -> str | None:
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return f"-> {os.readlink(path)}"
        if not stat.S_ISREG(status.st_mode):
            return None
        key = (status.st_dev, status.st_ino, stamp(status))
        if key not in _known:
            _known[key] = _read(path, status.st_size)
        return _known[key]
    except OSError:  # A bad sector is damage like any other.
        return None


def _read(path: str, size: int) -> str:
    if size < _LARGE:
        # Most files are small, and for them one read costs less than a buffer for many.
        with open(path, "rb", buffering=0) as file:
            return hashlib.sha256(file.readall()).hexdigest()
    found = files.sha256(path)
    files.drop_cached_pages(path)
    return found
