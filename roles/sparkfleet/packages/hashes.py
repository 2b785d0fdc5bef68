"""Hashes of files and trees on the controller, remembered for as long as nothing touches them."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from sparkfleet.packages.cache import cache_dir
from sparkfleet_runtime.node.files import sha256, write

# File systems keep times in ticks, so a second write within one tick would leave no trace.
_SETTLED_NS = 2 * 10**9


def file_hash(path: Path) -> str:
    """The file's sha256. It is read only if it has been touched since the last time."""
    return _remembered(path, [path], lambda: sha256(path))


def tree_hash(root: Path) -> str:
    """Covers every name, content, link and execute bit. Files are read only if one has been touched."""
    paths = []
    for folder, folders, files in os.walk(root):
        paths += [Path(folder, name) for name in (*folders, *files)]
    paths.sort()

    def read() -> str:
        return _hash_of([[str(path.relative_to(root)), _describe(path)] for path in paths])

    return _remembered(root, paths, read)


def _describe(path: Path) -> str:
    if path.is_symlink():
        return f"link {os.readlink(path)}"
    if not path.is_file():
        return "folder"
    kind = "program" if path.stat().st_mode & 0o100 else "file"
    return f"{kind} {sha256(path)}"


def _remembered(place: Path, paths: Sequence[Path], read: Callable[[], str]) -> str:
    """Every write moves a file's ctime, and no program can set that back."""
    now = time.time_ns()
    stats = [os.stat(path, follow_symlinks=path == place) for path in paths]
    stamps = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    stamp = _hash_of([list(map(str, paths)), stamps])
    record = cache_dir("hashes") / _hash_of(str(place.absolute()))
    with suppress(OSError, ValueError):
        known_stamp, known_hash = record.read_text().split()
        if known_stamp == stamp:
            return known_hash
    found = read()
    if all(now - stat.st_ctime_ns > _SETTLED_NS for stat in stats):
        # Without the record, the next run is only slower.
        with suppress(OSError):
            write(record, f"{stamp} {found}\n", 0o600)
    return found


def _hash_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
