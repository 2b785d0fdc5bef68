"""Files that builds take as input or share as output. Each lies alone in a folder named by its key."""

import hashlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.layout import Layout


def folder(layout: Layout) -> Path:
    return layout.root / "builds/store"


def digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None


def find(layout: Layout, key: str) -> Path | None:
    return next((folder(layout) / key).glob("*"), None)


def require(layout: Layout, key: str) -> Path:
    if not (file := find(layout, key)):
        raise SparkfleetError(f"{folder(layout) / key} has gone since the plan was made. Deploy again.")
    return file


def describe(layout: Layout, key: str) -> dict[str, str]:
    file = require(layout, key)
    return {"path": str(file), "sha256": digest(file) or ""}


def expect(layout: Layout, key: str) -> str:
    """An empty folder for the file to arrive in."""
    incoming = _incoming(layout, key)
    shutil.rmtree(incoming, ignore_errors=True)
    incoming.mkdir(parents=True)
    return str(incoming)


def accept(layout: Layout, key: str, sha256: str | None = None) -> None:
    """Move the file that has arrived into the store."""
    incoming = _incoming(layout, key)
    (file,) = incoming.iterdir()
    if sha256 and digest(file) != sha256:
        shutil.rmtree(incoming)
        raise SparkfleetError(f"{file.name} arrived damaged. Check the link and the disk, and deploy again.")
    with file.open("rb") as written:
        os.fsync(written.fileno())
    shutil.rmtree(folder(layout) / key, ignore_errors=True)
    incoming.rename(folder(layout) / key)


def keep_only(layout: Layout, keys: Collection[str]) -> None:
    for entry in list(folder(layout).glob("*")):
        if entry.name not in keys:
            shutil.rmtree(entry)


def _incoming(layout: Layout, key: str) -> Path:
    return folder(layout) / f".incoming-{key}"
