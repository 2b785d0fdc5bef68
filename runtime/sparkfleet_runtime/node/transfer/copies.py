"""Files that a node already has somewhere. They are hashed before use, and never written to."""

import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.transfer import store
from sparkfleet_runtime.node.transfer.manifest import Files, read_record, sha256, sizes
from sparkfleet_runtime.node.transfer.pool import Pool, writing


def find(
    layout: Layout, files: Files, folders: Sequence[str], damaged: Sequence[Path]
) -> dict[str, list[str]]:
    """Hash -> paths that may hold it, likeliest first: ours by their manifests, the operator's by name."""
    wanted = sizes(files)
    found = defaultdict(list)
    places = [(digest, Pool(layout).verified / digest) for digest in wanted]
    for folder in store.folders(layout):
        if record := read_record(folder):
            places += [(digest, folder / path) for path, (_, digest) in record["files"].items()]
    places += [(digest, Path(folder, path)) for folder in folders for path, (_, digest) in files.items()]
    for digest, path in places:
        if digest in wanted and has_size(path, wanted[digest]) and not any(map(path.samefile, damaged)):
            found[digest].append(str(path))
    return found


def has_size(path: Path, size: int) -> bool:
    return os.path.isfile(path) and path.stat().st_size == size


def can_link(layout: Layout, path: Path) -> bool:
    """Of the operator's files only weights are shared: the others get edited, which must not reach vLLM."""
    if path.is_relative_to(store.home(layout)):
        return True
    nearest = next(folder for folder in (store.home(layout), *store.home(layout).parents) if folder.exists())
    return (
        path.suffix == ".safetensors"
        and bool(path.stat().st_mode & stat.S_IROTH)
        and _mount_point(path.resolve()) == _mount_point(nearest.resolve())
    )


def adopt(layout: Layout, places: dict[str, list[str]]) -> list[str]:
    """Takes into the pool the first place of each hash that really holds it. Returns those hashes."""
    with writing():
        return [digest for digest in places if any(_adopt(layout, Path(at), digest) for at in places[digest])]


def _adopt(layout: Layout, source: Path, digest: str) -> bool:
    if not os.path.isfile(source):
        return False
    pool = Pool(layout)
    trial = pool.scratch / digest
    try:
        if can_link(layout, source):
            with suppress(OSError):  # a bind mount, say
                os.link(source.resolve(), trial)
        linked = trial.exists()
        if not linked:
            shutil.copyfile(source, trial)
            store.forget(source)
        if sha256(trial) != digest:
            return False
        (pool.admit if linked else pool.keep)(trial, digest)
        return True
    finally:
        trial.unlink(missing_ok=True)


def _mount_point(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir() and folder.is_mount())
