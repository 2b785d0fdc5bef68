"""The artifacts that a node holds."""

import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import gauge, state
from sparkfleet_runtime.node.artifacts import stamps
from sparkfleet_runtime.node.artifacts.manifest import (
    RECORD,
    Files,
    Record,
    digest_of,
    read_record,
    records_in,
    size_of,
)
from sparkfleet_runtime.node.files import drop_cached_pages, sha256
from sparkfleet_runtime.node.layout import MARK, Layout
from sparkfleet_runtime.node.records import NewerFormat

HASHERS = 8
_ID = re.compile("[0-9a-f]{16}")
# vLLM and transformers look for such files, so one that is added changes the model.
_LOADED = (".safetensors", ".json", ".jinja")


class Condition(TypedDict):
    complete: bool
    drifted: list[str]


def inspect(layout: Layout, id: str, deep: bool = False) -> Condition:
    """Files drift when they vanish, are added or are touched in any way. Only `deep` reads the others."""
    folder = layout.artifact(id)
    record = read_record(folder)
    if record is None or not layout.is_complete(folder):
        return Condition(complete=False, drifted=[])
    drifted = {*stamps.moved(folder, record), *strays(folder, record["files"])}
    if deep:
        drifted.update(_differing(folder, record, record["files"].keys() - drifted))
        drop_idle_page_cache(layout, id)
    return Condition(complete=True, drifted=sorted(drifted))


def verify(layout: Layout, id: str) -> list[str]:
    """The files that truly differ from what the id says. Hashes only those without a valid stamp.

    Writes nothing. If the artifact is missing or incomplete, its completion mark is what differs.
    """
    folder = layout.artifact(id)
    record = read_record(folder)
    if not layout.is_complete(folder):
        return [MARK]
    if record is None:
        return [RECORD]
    differing = _differing(folder, record, stamps.unproven(folder, record))
    return sorted([*differing, *strays(folder, record["files"])])


def strays(folder: Path, files: Files) -> list[str]:
    """Files that someone added, and that the engine could load."""
    names = [path.name for path in folder.glob("[!.]*")]
    return sorted(name for name in names if name.endswith(_LOADED) and name not in files)


def files_of(layout: Layout, id: str) -> Files | None:
    record = read_record(layout.artifact(id))
    return record["files"] if record else None


def prune(layout: Layout, keep_ids: list[str]) -> list[str]:
    """Removes our other artifacts, though never one that is serving. Returns their ids."""
    kept = {*keep_ids, *serving(layout)}
    doomed = {
        folder: record for folder, record in records_in(home(layout)).items() if folder.name not in kept
    }
    with stamps.carried(home(layout)):
        for folder, record in doomed.items():
            _remove(folder, record)
    return [folder.name for folder in doomed]


def drop_page_cache(layout: Layout, id: str) -> None:
    """The page cache and the GPU share memory, and vLLM refuses to start beside a freshly copied model."""
    for path in _paths(layout.artifact(id)):
        drop_cached_pages(path)


def drop_idle_page_cache(layout: Layout, id: str) -> None:
    """Spares the files that the serving artifact shares with this one, and so all of its own."""
    spared = {_inode(path) for running in serving(layout) for path in _paths(layout.artifact(running))}
    for path in _paths(layout.artifact(id)):
        if _inode(path) not in spared:
            drop_cached_pages(path)


def serving(layout: Layout) -> list[str]:
    stored = state.read(layout)
    deployments = filter(None, (stored["current"], stored["trial"]))
    return [id for deployment in deployments for id in state.artifacts(deployment)]


def folders(layout: Layout) -> list[Path]:
    """The artifacts that we made and recorded. Whatever else lies beside them is someone else's."""
    return list(records_in(home(layout)))


def is_ours(folder: Path) -> bool:
    """Also true for one whose record is lost, which a sync may complete again but nothing removes."""
    if folder.is_symlink() or not _ID.fullmatch(folder.name):
        return False
    return Layout.is_complete(folder) or read_record(folder) is not None


def home(layout: Layout) -> Path:
    return layout.artifact("any").parent


def digest(path: Path) -> str | None:
    try:
        return sha256(path) if path.is_file() else None
    except OSError:  # a bad sector is damage like any other
        return None


def _differing(folder: Path, record: Record, paths: Collection[str]) -> list[str]:
    tally = gauge.Tally(sum(size_of(record["files"], path) for path in paths))

    def differs(path: str) -> bool:
        found = digest(folder / path)
        tally.add(size_of(record["files"], path))
        return found != digest_of(record["files"], path)

    with gauge.showing("Verifying the model", tally.text), ThreadPoolExecutor(HASHERS) as pool:
        verdicts = list(pool.map(differs, paths))
    return [path for path, verdict in zip(paths, verdicts, strict=True) if verdict]


def _remove(folder: Path, record: Record) -> None:
    """Removes what the record lists. A file that someone added stays, with its folder."""
    # The mark goes first and the record last, so that what a kill leaves is incomplete and still ours.
    (folder / MARK).unlink(missing_ok=True)
    subfolders: set[Path] = set()
    for path in map(Path, record["files"]):
        parents = [folder / parent for parent in path.parents[:-1]]
        if not any(parent.is_symlink() for parent in parents):
            with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
                (folder / path).unlink()
            subfolders.update(parents)
    (folder / RECORD).unlink()
    for empty in [*sorted(subfolders, reverse=True), folder]:
        with suppress(OSError):
            empty.rmdir()


def _paths(folder: Path) -> Iterator[Path]:
    with suppress(NewerFormat):
        if record := read_record(folder):
            yield from (folder / path for path in record["files"])


def _inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None
