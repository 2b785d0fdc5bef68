"""Stamps tell without reading a file that it is as it was when hashed.

No program can set a file's ctime, so it shows an edit that kept the size and the mtime. Our own hard links
move it too, and must be made and removed under `carried`.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sparkfleet_runtime.node.artifacts.manifest import Record, read_record, records_in, write_record

_lock = threading.RLock()


def moved(folder: Path, record: Record) -> list[str]:
    """The files that are gone, are known to be damaged, or have been touched since they were hashed."""
    return [path for path in record["files"] if not _holds(folder, record, path)]


def unproven(folder: Path, record: Record) -> list[str]:
    """Those that moved, and those for which an older sparkfleet recorded no ctime."""
    unstamped = record["files"].keys() - record.get("ctimes", {}).keys()
    return sorted({*moved(folder, record), *unstamped})


def put(record: Record, path: str, status: os.stat_result) -> None:
    record["mtimes"][path] = status.st_mtime_ns
    record.setdefault("ctimes", {})[path] = status.st_ctime_ns


def renew(folder: Path, sound: dict[str, os.stat_result], damaged: Iterable[str] = ()) -> None:
    """Records what hashing has shown. A damaged file loses its stamp, so that the damage stays known."""
    with _lock:
        record = read_record(folder)
        if record is None:
            return
        for path, status in sound.items():
            put(record, path, status)
        for path in damaged:
            record["mtimes"].pop(path, None)
            record.get("ctimes", {}).pop(path, None)
        # The folder's date tells which artifact was staged last.
        dated = folder.stat()
        write_record(folder, record)
        os.utime(folder, ns=(dated.st_atime_ns, dated.st_mtime_ns))


@contextmanager
def carried(home: Path) -> Iterator[None]:
    """Stamps that hold before this block hold after it. Keep it short: an edit within it may be missed."""
    with _lock:
        before = {folder: _proven(folder, record) for folder, record in records_in(home).items()}
        try:
            yield
        finally:
            for folder, statuses in before.items():
                if relinked := _relinked(folder, statuses):
                    # A stamp that a full disk keeps us from writing costs only a later hashing.
                    with suppress(OSError):
                        renew(folder, relinked)


def _holds(folder: Path, record: Record, path: str) -> bool:
    try:
        status = (folder / path).stat()
    except OSError:
        return False
    if status.st_size != record["files"][path][0] or status.st_mtime_ns != record["mtimes"].get(path):
        return False
    return record.get("ctimes", {}).get(path) in (None, status.st_ctime_ns)


def _proven(folder: Path, record: Record) -> dict[str, os.stat_result]:
    doubted = unproven(folder, record)
    return {path: (folder / path).stat() for path in record["files"].keys() - doubted}


def _relinked(folder: Path, before: dict[str, os.stat_result]) -> dict[str, os.stat_result]:
    """The files of which only the ctime has moved."""
    found = {}
    for path, old in before.items():
        with suppress(FileNotFoundError):
            new = (folder / path).stat()
            same = (new.st_ino, new.st_size, new.st_mtime_ns) == (old.st_ino, old.st_size, old.st_mtime_ns)
            if same and new.st_ctime_ns != old.st_ctime_ns:
                found[path] = new
    return found
