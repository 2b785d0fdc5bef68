"""Small file operations that survive a kill or a power cut."""

import glob
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import cache_from_source
from pathlib import Path
from typing import BinaryIO, Protocol

from sparkfleet_runtime.node import disk as real_disk
from sparkfleet_runtime.node.layout import Layout

CHUNK = 1 << 21


class Disk(Protocol):
    """The real one is the module `disk`."""

    def read(self, path: Path) -> bytes: ...
    def create(self, path: Path, data: bytes, mode: int, group: str | None) -> None: ...
    def flush(self, path: Path) -> None: ...
    def rename(self, old: Path, new: Path) -> None: ...
    def remove(self, path: Path) -> None: ...


def write(
    path: Path, data: bytes | str, mode: int = 0o644, group: str | None = None, disk: Disk = real_disk
) -> None:
    """Readers see the old content or the new, and never a wider mode than `mode`."""
    with replacing(path, disk) as draft:
        disk.create(draft, data.encode() if isinstance(data, str) else data, mode, group)


@contextmanager
def replacing(path: Path, disk: Disk = real_disk) -> Iterator[Path]:
    """Yields the name of a draft. The block makes that file, which then takes the path's place."""
    draft = draft_for(path)
    try:
        yield draft
        disk.flush(draft)
        disk.rename(draft, path)
    finally:
        with suppress(OSError):
            disk.remove(draft)
    disk.flush(path.parent)


def draft_for(path: Path) -> Path:
    """A hidden name beside the file, since a rename is atomic only within one file system."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}")


@contextmanager
def created(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Opens a new file, whose content is on the disk when the block ends. The umask narrows `mode`."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    with open(descriptor, "wb") as file:
        yield file
        file.flush()
        os.fsync(descriptor)


def sha256(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def drop_cached_pages(path: Path | str) -> None:
    """On a Spark the page cache takes memory from the GPU. Pages that a rank has mapped stay."""
    with suppress(OSError), open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def drop_bytecode(source: Path) -> list[Path]:
    """Removes what Python compiled from a file, and returns those paths.

    Python trusts bytecode whose source has the same size and second, which an edit may keep.
    """
    if source.suffix != ".py":
        return []
    dropped = []
    # The two differ under PYTHONPYCACHEPREFIX.
    for folder in {source.with_name("__pycache__"), Path(cache_from_source(str(source))).parent}:
        for compiled in folder.glob(f"{glob.escape(source.stem)}.*.pyc"):
            compiled.unlink(missing_ok=True)
            dropped.append(compiled)
    return dropped


def read(path: Path | str) -> str | None:
    """None where there is nothing to read, which for /sys and /proc is an observation."""
    try:
        return Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return None


def put_chunk(layout: Layout, path: str, offset: int, data: bytes) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(data)


def get_chunk(layout: Layout, path: str, offset: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(CHUNK)
