"""The artifacts that a node holds."""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.artifact import ArtifactError
from sparkfleet_runtime.artifact.contents import FolderContents
from sparkfleet_runtime.artifact.summary import has_chat_template
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.files import write
from sparkfleet_runtime.node.layout import MARK, Layout
from sparkfleet_runtime.node.transfer.manifest import RECORD, Record, read_record, sha256

_HASHERS = 8


class Condition(TypedDict):
    complete: bool
    drifted: list[str]


def inspect(layout: Layout, id: str, deep: bool = False) -> Condition:
    """Files drift when they vanish or change size or mtime. `deep` also hashes the others."""
    folder = layout.artifact(id)
    record = read_record(folder)
    if record is None or not layout.is_complete(folder):
        return Condition(complete=False, drifted=[])
    files = record["files"]
    sound = [path for path in files if _stamp(folder / path) == (files[path][0], record["mtimes"].get(path))]
    if deep:
        with ThreadPoolExecutor(_HASHERS) as pool:
            digests = list(pool.map(_digest, [folder / path for path in sound]))
        sound = [path for path, digest in zip(sound, digests, strict=True) if digest == files[path][1]]
        drop_idle_page_cache(layout, id)
    return Condition(complete=True, drifted=sorted(files.keys() - sound))


def prune(layout: Layout, keep_ids: Collection[str]) -> list[str]:
    """Removes all other artifacts, though never the one that is serving. Returns their ids."""
    kept = {*keep_ids, *serving(layout)}
    doomed = [folder for folder in folders(layout) if folder.name not in kept]
    for folder in doomed:
        # First, so that what a kill leaves does not pass for complete.
        (folder / MARK).unlink(missing_ok=True)
        shutil.rmtree(folder)
    return [folder.name for folder in doomed]


def drop_page_cache(layout: Layout, id: str) -> None:
    """The page cache and the GPU share memory, and vLLM refuses to start beside a freshly copied model."""
    for path in _paths(layout.artifact(id)):
        forget(path)


def drop_idle_page_cache(layout: Layout, id: str) -> None:
    """Spares the files that the serving artifact shares with this one, and so all of its own."""
    spared = {_inode(path) for running in serving(layout) for path in _paths(layout.artifact(running))}
    for path in _paths(layout.artifact(id)):
        if _inode(path) not in spared:
            forget(path)


def forget(path: Path) -> None:
    """Drops a file's clean pages, and starts writing out its dirty ones."""
    with suppress(OSError), path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def serving(layout: Layout) -> list[str]:
    stored = state.read(layout)
    deployments = filter(None, (stored["current"], stored["trial"]))
    return [id for deployment in deployments for id in state.artifacts(deployment)]


def takes_chats(layout: Layout, id: str) -> bool:
    try:
        return has_chat_template(FolderContents(layout.artifact(id)))
    except ArtifactError:  # The sync reports and repairs a damaged file.
        return False


def folders(layout: Layout) -> list[Path]:
    return sorted(path for path in home(layout).glob("[!.]*") if path.is_dir() and not path.is_symlink())


def home(layout: Layout) -> Path:
    return layout.artifact("any").parent


def write_record(folder: Path, record: Record) -> None:
    write(folder / RECORD, json.dumps(record).encode())


def _paths(folder: Path) -> Iterator[Path]:
    record = read_record(folder)
    return (folder / path for path in (record["files"] if record else ()))


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


def _digest(path: Path) -> str | None:
    try:
        return sha256(path)
    except OSError:  # a bad sector is damage like any other
        return None
