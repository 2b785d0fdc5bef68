"""The steps that take an artifact from wanted to complete: assess, prepare, begin, assemble, seal."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.artifacts import copies, stamps, store, upkeep
from sparkfleet_runtime.node.artifacts.manifest import (
    VERSION,
    Files,
    Record,
    digest_of,
    digests,
    identify,
    read_record,
    records_in,
    sizes,
    write_record,
)
from sparkfleet_runtime.node.artifacts.pool import Pool, link, listing, make_folder, writing
from sparkfleet_runtime.node.disk import flush
from sparkfleet_runtime.node.files import write
from sparkfleet_runtime.node.layout import MARK, Layout


class Needs(TypedDict):
    complete: bool
    drifted: list[str]
    damaged: list[str]  # those of the drifted that only hashing showed
    fetch_bytes: int
    absent: dict[str, int]  # the bytes to fetch of each file, by its hash
    copy_bytes: int  # of those that are reused, and cannot be linked
    reuse_files: int
    reuse_bytes: int
    disk_bytes: int
    unused: list[str]  # those of the folders that have none of its files
    changed: list[str]  # the files that are not as in the last artifact with the same weights


class Holdings(TypedDict):
    held: list[str]
    places: dict[str, list[str]]
    partial: dict[str, int]


def assess(layout: Layout, files: Files, folders: list[str], deep: bool) -> Needs | None:
    """What it takes to hold `files`, or None. Writes nothing, and reads no file unless `deep`."""
    id = identify(files)
    condition = store.inspect(layout, id, deep)
    _refuse_what_is_not_ours(layout, files)
    unproven = _unproven(layout, files)
    if condition["complete"] and not condition["drifted"] and not unproven:
        return None
    damaged = sorted({*condition["drifted"]} - {*store.inspect(layout, id)["drifted"]})
    wanted = {path: files[path] for path in [*unproven, *damaged]}
    places = copies.find(
        layout, wanted, _with_own(layout, id, folders), [layout.artifact(id) / path for path in damaged]
    )
    received = Pool(layout).received()
    reuse = {digest: size for digest, size in sizes(wanted).items() if digest in places}
    absent = {key: size for key, size in sizes(wanted).items() if key not in places}
    fetch = {key: max(0, size - received.get(key, 0)) for key, size in absent.items()}
    copied = [size for key, size in reuse.items() if not copies.can_link(layout, Path(places[key][0]))]
    freed = sum(status.st_size for path in _stale(layout, files) if (status := path.lstat()).st_nlink == 1)
    return Needs(
        complete=condition["complete"],
        drifted=condition["drifted"],
        damaged=damaged,
        fetch_bytes=sum(fetch.values()),
        absent=fetch,
        copy_bytes=sum(copied),
        reuse_files=len(reuse),
        reuse_bytes=sum(reuse.values()),
        disk_bytes=max(0, sum(fetch.values()) + sum(copied) - freed),
        unused=[folder for folder in folders if not copies.offers_any(folder, files)],
        changed=[] if condition["complete"] else _changed(layout, files),
    )


def prepare(layout: Layout, files: Files, damaged: list[str]) -> None:
    """Frees what an abandoned run for another artifact left."""
    with stamps.carried(store.home(layout)):
        for path in list(_stale(layout, files)):
            path.unlink()
    note_damage(layout, files, damaged)


def note_damage(layout: Layout, files: Files, damaged: list[str]) -> None:
    """Records the files as damaged, so that a later run sees it without a deep verify."""
    if damaged:
        with writing():
            stamps.renew(layout.artifact(identify(files)), {}, damaged)


def begin(layout: Layout, files: Files, folders: list[str]) -> Holdings:
    """Offers the sound files of a complete artifact to peers, and says where the others may be."""
    pool, id = Pool(layout), identify(files)
    _refuse_what_is_not_ours(layout, files)
    sound = files.keys() - _unproven(layout, files)
    with writing(), stamps.carried(store.home(layout)):
        shutil.rmtree(pool.scratch, ignore_errors=True)
        pool.create()
        upkeep.drop_shared_leftovers(layout)
        for path in sound:
            link(layout.artifact(id) / path, pool.verified / digest_of(files, path), pool.scratch)
    places = copies.find(layout, files, _with_own(layout, id, folders), ())
    return Holdings(held=[digest_of(files, path) for path in sound], places=places, partial=pool.received())


def assemble(layout: Layout, files: Files) -> None:
    """Gives the pool's files their names, durably."""
    pool, folder = Pool(layout), layout.artifact(identify(files))
    with writing():
        if read_record(folder) is None:
            # The record comes first, since it is what makes the folder ours to remove.
            make_folder(folder)
            write_record(folder, Record(version=VERSION, files=files, mtimes={}))
            (folder / MARK).unlink(missing_ok=True)
        for digest in sizes(files):
            flush(pool.verified / digest)
        with stamps.carried(store.home(layout)):
            for path, digest in digests(files).items():
                make_folder((folder / path).parent)
                _replace(layout, folder / path, digest)
        for parent in {folder / parent for path in files for parent in Path(path).parents}:
            flush(parent)


def seal(layout: Layout, files: Files) -> None:
    folder = layout.artifact(identify(files))
    with writing():
        record = Record(version=VERSION, files=files, mtimes={})
        for path in files:
            stamps.put(record, path, (folder / path).stat())
        if read_record(folder) != record:
            write_record(folder, record)
        if not layout.is_complete(folder):
            write(folder / MARK, "")
        Pool(layout).remove()
    store.drop_idle_page_cache(layout, folder.name)


def _changed(layout: Layout, files: Files) -> list[str]:
    """This names an edit also where no manifest and no download has left a hash."""
    siblings = {}
    for folder, record in records_in(store.home(layout)).items():
        if layout.is_complete(folder) and _weights(record["files"]) == _weights(files):
            siblings[(folder / MARK).stat().st_mtime_ns] = record["files"]
    if not siblings:
        return []
    last = siblings[max(siblings)]
    # A file on the Hub may still stand under its git id. It would have its sha256 if we held a copy.
    return sorted(path for path in files if last.get(path) != files[path])


def _weights(files: Files) -> dict[str, str]:
    return {path: digest for path, digest in digests(files).items() if path.endswith(".safetensors")}


def _unproven(layout: Layout, files: Files) -> list[str]:
    folder = layout.artifact(identify(files))
    record = read_record(folder)
    if record is None or not layout.is_complete(folder):
        return list(files)
    return stamps.unproven(folder, record)


def _refuse_what_is_not_ours(layout: Layout, files: Files) -> None:
    """A sync neither replaces nor removes what someone else put where the artifact goes."""
    folder = layout.artifact(identify(files))
    if not os.path.lexists(folder):
        return
    if not store.is_ours(folder) and not _is_unfinished(layout, files):
        raise SparkfleetError(
            f"{folder} is where the artifact goes, but sparkfleet has no record of making it. Move it away."
        )
    if strays := store.strays(folder, files):
        raise SparkfleetError(
            f"{folder / strays[0]} is no part of that artifact, and vLLM could load it. Move it away, "
            "or into the model's source."
        )
    for parent in {parent for path in files for parent in Path(path).parents}:
        if (folder / parent).is_symlink():
            raise SparkfleetError(f"{folder / parent} is a link that sparkfleet did not make. Remove it.")


def _is_unfinished(layout: Layout, files: Files) -> bool:
    """An older sparkfleet wrote the record last. What a kill left of its folder is still in the pool."""
    folder = layout.artifact(identify(files))
    if folder.is_symlink() or not folder.is_dir():
        return False
    pooled = {path.lstat().st_ino for path in Pool(layout).verified.glob("*")}
    return all(path.is_dir() or path.lstat().st_ino in pooled for path in folder.rglob("[!.]*"))


def _replace(layout: Layout, target: Path, digest: str) -> None:
    """A damaged file is also replaced in the other artifacts that share it: a rollback may need them."""
    pool = Pool(layout)
    source = pool.verified / digest
    sharers = []
    if target.exists() and not target.samefile(source):
        for folder, record in records_in(store.home(layout)).items():
            for path, held in digests(record["files"]).items():
                if held == digest and (folder / path).exists() and target.samefile(folder / path):
                    sharers.append((folder, path))
    link(source, target, pool.scratch)
    for folder, path in sharers:
        link(source, folder / path, pool.scratch)
    for folder, path in sharers:
        stamps.renew(folder, {path: source.stat()})


def _with_own(layout: Layout, id: str, folders: Sequence[str]) -> list[str]:
    """A folder that lost its manifest may still hold the files."""
    return [str(layout.artifact(id)), *folders]


def _stale(layout: Layout, files: Files) -> Iterator[Path]:
    pool, wanted = Pool(layout), sizes(files)
    for folder in (pool.verified, pool.partial):
        yield from (folder / name for name in listing(folder).keys() - wanted.keys())
