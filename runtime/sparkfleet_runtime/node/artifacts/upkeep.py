"""Keeps held artifacts provable: hashes what has no valid stamp, and ends sharing with others' folders.

An older sparkfleet hard-linked weights from the operator's folder, where an edit in place reached them.
"""

import os
import stat
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import gauge
from sparkfleet_runtime.node.artifacts import copies, stamps, store
from sparkfleet_runtime.node.artifacts.manifest import digests, records_in
from sparkfleet_runtime.node.artifacts.pool import Pool, link, writing
from sparkfleet_runtime.node.files import drop_cached_pages
from sparkfleet_runtime.node.layout import Layout


class Chores(TypedDict):
    hash_files: int
    copy_files: int
    copy_bytes: int


@dataclass
class _File:
    """One inode, and all the names that it has here."""

    status: os.stat_result
    digest: str = ""
    names: list[tuple[Path, str]] = field(default_factory=list)  # an artifact's folder, and a path in it
    pooled: list[Path] = field(default_factory=list)
    unproven: bool = False
    damaged: bool = True  # until a name turns up that is not known to be

    @property
    def is_shared(self) -> bool:
        """Whether someone could write to it from outside."""
        if not stat.S_ISREG(self.status.st_mode) or self.status.st_uid != os.geteuid():
            return True
        return self.status.st_nlink > len(self.names) + len(self.pooled)


def assess(layout: Layout) -> Chores | None:
    """Reads no file."""
    due = _due(layout)
    if not due:
        return None
    shared = [file for file in due if file.is_shared]
    return Chores(
        hash_files=len(due) - len(shared),
        copy_files=len(shared),
        copy_bytes=sum(_path(file).stat().st_size for file in shared),
    )


def carry_out(layout: Layout) -> None:
    with writing():
        Pool(layout).create()
        due = _due(layout)
        tally = gauge.Tally(sum(file.status.st_size for file in due))

        def settle(file: _File) -> None:
            _settle(layout, file)
            tally.add(file.status.st_size)

        with gauge.showing("Verifying the models", tally.text), ThreadPoolExecutor(store.HASHERS) as workers:
            list(workers.map(settle, due))
        Pool(layout).remove_if_empty()


def drop_shared_leftovers(layout: Layout) -> None:
    """What an interrupted older sync linked into the pool must not pass into an artifact."""
    for file in _files(layout):
        if file.is_shared and not file.names:
            for path in file.pooled:
                path.unlink()


def _due(layout: Layout) -> list[_File]:
    """Known damage is left to the repair of the artifact, when it is wanted again."""
    sound = [file for file in _files(layout) if not file.damaged]
    return [file for file in sound if file.unproven or file.is_shared]


def _files(layout: Layout) -> list[_File]:
    found: dict[tuple[int, int], _File] = {}

    def at(path: Path) -> _File:
        status = path.lstat()
        return found.setdefault((status.st_dev, status.st_ino), _File(status))

    for folder, record in records_in(store.home(layout)).items():
        unproven = set(stamps.unproven(folder, record))
        for path, digest in digests(record["files"]).items():
            if not os.path.isfile(folder / path):
                continue
            file = at(folder / path)
            file.digest = digest
            file.names.append((folder, path))
            if path in record["mtimes"]:
                file.damaged = False
                file.unproven |= path in unproven
    for leftover in Pool(layout).verified.glob("*"):
        with suppress(FileNotFoundError):
            at(leftover).pooled.append(leftover)
    return list(found.values())


def _settle(layout: Layout, file: _File) -> None:
    status: os.stat_result | None
    if file.is_shared:
        status = _replace_by_copy(layout, file)
    else:
        # Taken first, so that an edit during the hashing moves the stamp again.
        status = _path(file).stat()
        if store.digest(_path(file)) != file.digest:
            status = None
        drop_cached_pages(_path(file))
    paths = defaultdict(list)
    for folder, path in file.names:
        paths[folder].append(path)
    for folder, inside in paths.items():
        if status:
            stamps.renew(folder, dict.fromkeys(inside, status))
        else:
            stamps.renew(folder, {}, damaged=inside)


def _replace_by_copy(layout: Layout, file: _File) -> os.stat_result | None:
    """None if the file is damaged already. The other folder keeps the old one."""
    with copies.private_copy(layout, _path(file), file.digest) as copy:
        if copy is None:
            return None
        for target in [*(folder / path for folder, path in file.names), *file.pooled]:
            link(copy, target, Pool(layout).scratch)
    return _path(file).stat()


def _path(file: _File) -> Path:
    folder, path = file.names[0]
    return folder / path
