"""Deleting that follows no link and enters no mount."""

import glob
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

MOUNTINFO = Path("/proc/self/mountinfo")


def mounts() -> set[Path]:
    """From the kernel's list, since a bind mount has the device number of its surroundings."""
    found = set()
    for line in MOUNTINFO.read_bytes().splitlines():
        escaped = line.split()[4]
        name = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)
        found.add(Path(os.fsdecode(name)))
    return found


def real(path: Path) -> Path:
    """Where the entry itself lies, also if it is a link."""
    return path.parent.resolve() / path.name


def erase(path: Path, mounted: Collection[Path], owner: int | None = None) -> None:
    """With `owner`, only that user's entries go. A folder stays if anything in it does."""
    pending = [real(path)]
    folders = []
    while pending:
        entry = pending.pop()
        if entry in mounted or not os.path.lexists(entry):
            continue
        is_wanted = owner is None or entry.lstat().st_uid == owner
        if entry.is_dir() and not entry.is_symlink():
            pending.extend(entry.iterdir())
            if is_wanted:
                folders.append(entry)
        elif is_wanted:
            entry.unlink()
    remove_if_empty(reversed(folders))


def remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def with_drafts(paths: Iterable[Path]) -> list[Path]:
    """Those that exist, and what an interrupted write of one has left beside it."""
    found: list[Path] = []
    for path in paths:
        found.extend(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-z_]' * 8}"))
        if os.path.lexists(path):
            found.append(path)
    return found
