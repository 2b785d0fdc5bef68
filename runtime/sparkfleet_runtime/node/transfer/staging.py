"""The steps that take an artifact from wanted to complete: assess, prepare, begin, assemble, seal."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node.files import write
from sparkfleet_runtime.node.layout import MARK, Layout
from sparkfleet_runtime.node.transfer import copies, store
from sparkfleet_runtime.node.transfer.manifest import VERSION, Files, Record, identify, read_record, sizes
from sparkfleet_runtime.node.transfer.pool import Pool, link, listing, make_folder, writing


class Needs(TypedDict):
    complete: bool
    drifted: list[str]
    damaged: list[str]  # those of the drifted that only hashing showed
    fetch_files: int
    fetch_bytes: int
    reuse_files: int
    reuse_bytes: int
    disk_bytes: int


class Holdings(TypedDict):
    held: list[str]
    places: dict[str, list[str]]
    partial: dict[str, int]


def assess(layout: Layout, files: Files, folders: Sequence[str], deep: bool) -> Needs | None:
    """What it takes to hold `files`, or None. Writes nothing, and reads no file unless `deep`."""
    id = identify(files)
    condition = store.inspect(layout, id, deep)
    if condition["complete"] and not condition["drifted"]:
        return None
    damaged = sorted({*condition["drifted"]} - {*store.inspect(layout, id)["drifted"]})
    wanted = {path: files[path] for path in condition["drifted"] or files}
    places = copies.find(
        layout, wanted, _with_own(layout, id, folders), [layout.artifact(id) / path for path in damaged]
    )
    received = Pool(layout).received()
    reuse = {digest: size for digest, size in sizes(wanted).items() if digest in places}
    fetch = [max(0, size - received.get(key, 0)) for key, size in sizes(wanted).items() if key not in places]
    copied = [size for key, size in reuse.items() if not copies.can_link(layout, Path(places[key][0]))]
    freed = sum(status.st_size for path in _stale(layout, files) if (status := path.stat()).st_nlink == 1)
    return Needs(
        complete=condition["complete"],
        drifted=condition["drifted"],
        damaged=damaged,
        fetch_files=len(fetch),
        fetch_bytes=sum(fetch),
        reuse_files=len(reuse),
        reuse_bytes=sum(reuse.values()),
        disk_bytes=max(0, sum(fetch) + sum(copied) - freed),
    )


def prepare(layout: Layout, files: Files, damaged: Sequence[str]) -> None:
    """Frees what an abandoned run for another artifact left."""
    for path in list(_stale(layout, files)):
        path.unlink()
    note_damage(layout, files, damaged)


def note_damage(layout: Layout, files: Files, damaged: Sequence[str]) -> None:
    """So that after a failed repair it takes no deep verify to see the damage."""
    folder = layout.artifact(identify(files))
    if damaged and (record := read_record(folder)):
        record["mtimes"] = {path: at for path, at in record["mtimes"].items() if path not in damaged}
        with writing():
            store.write_record(folder, record)


def begin(layout: Layout, files: Files, folders: Sequence[str]) -> Holdings:
    """Offers the sound files of a complete artifact to peers, and says where the others may be."""
    pool, id = Pool(layout), identify(files)
    condition = store.inspect(layout, id)
    sound = files.keys() - condition["drifted"] if condition["complete"] else set()
    with writing():
        shutil.rmtree(pool.scratch, ignore_errors=True)
        pool.create()
        for path in sound:
            link(layout.artifact(id) / path, pool.verified / files[path][1], pool.scratch)
    places = copies.find(layout, files, _with_own(layout, id, folders), ())
    return Holdings(held=[files[path][1] for path in sound], places=places, partial=pool.received())


def assemble(layout: Layout, files: Files) -> None:
    """Gives the pool's files their names, durably."""
    pool, folder = Pool(layout), layout.artifact(identify(files))
    with writing():
        if read_record(folder) is None:
            (folder / MARK).unlink(missing_ok=True)
        for path, (_, digest) in files.items():
            make_folder((folder / path).parent)
            _flush(pool.verified / digest)
            _replace(layout, folder / path, digest)
        for parent in {folder / parent for path in files for parent in Path(path).parents}:
            _flush(parent)


def seal(layout: Layout, files: Files) -> None:
    folder = layout.artifact(identify(files))
    with writing():
        mtimes = {path: (folder / path).stat().st_mtime_ns for path in files}
        record = Record(version=VERSION, files=files, mtimes=mtimes)
        if read_record(folder) != record:
            store.write_record(folder, record)
        if not layout.is_complete(folder):
            write(folder / MARK, "")
        shutil.rmtree(Pool(layout).root)
    store.drop_idle_page_cache(layout, folder.name)


def _replace(layout: Layout, target: Path, digest: str) -> None:
    """A damaged file is also replaced in the other artifacts that share it: a rollback may need them."""
    pool = Pool(layout)
    source = pool.verified / digest
    if target.exists() and not target.samefile(source):
        for folder in store.folders(layout):
            if not target.is_relative_to(folder) and (record := read_record(folder)):
                for path in [path for path, entry in record["files"].items() if entry[1] == digest]:
                    if (folder / path).exists() and target.samefile(folder / path):
                        link(source, folder / path, pool.scratch)
                        record["mtimes"][path] = source.stat().st_mtime_ns
                        store.write_record(folder, record)
    link(source, target, pool.scratch)


def _with_own(layout: Layout, id: str, folders: Sequence[str]) -> list[str]:
    """A folder that lost its manifest may still hold the files."""
    return [str(layout.artifact(id)), *folders]


def _stale(layout: Layout, files: Files) -> Iterator[Path]:
    pool, wanted = Pool(layout), sizes(files)
    for folder in (pool.verified, pool.partial):
        yield from (folder / name for name in listing(folder).keys() - wanted.keys())


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
