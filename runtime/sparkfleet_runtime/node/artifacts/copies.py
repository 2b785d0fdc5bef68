"""Files that a node already has somewhere. They are hashed before use, and never written to."""

import fcntl
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sparkfleet_runtime.node.artifacts import store
from sparkfleet_runtime.node.artifacts.manifest import Files, digests, records_in, sizes
from sparkfleet_runtime.node.artifacts.pool import Pool, writing
from sparkfleet_runtime.node.files import drop_cached_pages, sha256
from sparkfleet_runtime.node.layout import Layout

_FICLONE = 0x40049409  # Python names it from 3.12 on.


def find(
    layout: Layout, files: Files, folders: Sequence[str], damaged: Sequence[Path]
) -> dict[str, list[str]]:
    """Hash -> paths that may hold it, likeliest first: ours by their manifests, the operator's by name."""
    wanted = sizes(files)
    found = defaultdict(list)
    places = [(digest, Pool(layout).verified / digest) for digest in wanted]
    for held, record in records_in(store.home(layout)).items():
        places += [(digest, held / path) for path, digest in digests(record["files"]).items()]
    for folder in folders:
        places += _places_in(folder, files)
    for digest, path in places:
        if digest in wanted and has_size(path, wanted[digest]) and not any(map(path.samefile, damaged)):
            found[digest].append(str(path))
    return found


def offers_any(folder: str, files: Files) -> bool:
    wanted = sizes(files)
    return any(has_size(path, wanted[digest]) for digest, path in _places_in(folder, files))


def model_folders(folder: str) -> list[Path]:
    """The folder, and its snapshots if it is a repository in the Hugging Face cache."""
    return [Path(folder), *sorted(Path(folder).glob("snapshots/*"))]


def has_size(path: Path, size: int) -> bool:
    return os.path.isfile(path) and path.stat().st_size == size


def can_link(layout: Layout, path: Path) -> bool:
    """Only our own files are shared. An edit of anyone else's would reach the artifact."""
    home = store.home(layout)
    if not path.is_relative_to(home):
        return False
    inner = path.relative_to(home)
    if path.resolve() != home.resolve() / inner:
        return False
    return path.parent == Pool(layout).verified or store.is_ours(home / inner.parts[0])


def adopt(layout: Layout, places: dict[str, list[str]]) -> list[str]:
    """Takes into the pool the first place of each hash that really holds it. Returns those hashes."""
    with writing():
        return [digest for digest in places if any(_adopt(layout, Path(at), digest) for at in places[digest])]


@contextmanager
def private_copy(layout: Layout, source: Path, digest: str) -> Iterator[Path | None]:
    """A copy that lasts for this block, or None if it has another hash."""
    copy = Pool(layout).scratch / os.urandom(8).hex()
    try:
        _clone(source, copy)
        sound = sha256(copy) == digest
        copy.chmod(0o644)
        drop_cached_pages(source)
        drop_cached_pages(copy)
        yield copy if sound else None
    finally:
        copy.unlink(missing_ok=True)


def _places_in(folder: str, files: Files) -> Iterator[tuple[str, Path]]:
    for root in model_folders(folder):
        for path, digest in digests(files).items():
            yield digest, root / path


def _adopt(layout: Layout, source: Path, digest: str) -> bool:
    if not os.path.isfile(source):
        return False
    pool = Pool(layout)
    if can_link(layout, source):
        if store.digest(source) != digest:
            return False
        pool.admit(source, digest)
        return True
    with private_copy(layout, source, digest) as copy:
        if copy:
            pool.admit(copy, digest)
        return copy is not None


def _clone(source: Path, target: Path) -> None:
    """A reflink takes no time and no space, and a write to one side does not reach the other."""
    with source.open("rb") as original, target.open("xb") as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
        except OSError:  # ext4 has no reflinks, and none leads to another file system.
            shutil.copyfile(source, target)
        # So that the copy's pages can be dropped, and that a power cut leaves no stamp on a hollow file.
        os.fsync(copy.fileno())
