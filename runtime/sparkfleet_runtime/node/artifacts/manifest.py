"""Our manifest of an artifact: every file's size and sha256. Its hash is the artifact's id."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.files import write

VERSION = 1
RECORD = ".sparkfleet-manifest.json"

Files = Mapping[str, Sequence[Any]]  # path -> (bytes, sha256)


class Record(TypedDict):
    """The manifest as a node keeps it, in the artifact's folder."""

    version: int
    files: Files
    mtimes: dict[str, int]  # of the files that were sound when last hashed
    ctimes: NotRequired[dict[str, int]]  # of the same files; absent in older records


class NewerFormat(SparkfleetError):
    """A later sparkfleet wrote the file, so it is neither read nor replaced."""


def identify(files: Files) -> str:
    text = json.dumps({"version": VERSION, "files": files}, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def sizes(files: Files) -> dict[str, int]:
    """Hash -> bytes. Equal files move once."""
    return {digest: size for size, digest in files.values()}


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_versioned(path: Path) -> Any:
    """None if it is missing or damaged: all that we store can be worked out again."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    version = stored.get("version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise NewerFormat(
            f"{path} has format {version}, and this sparkfleet reads {VERSION}. Upgrade sparkfleet."
        )
    return stored if version == VERSION else None


def read_record(folder: Path) -> Record | None:
    """Only a folder that we made has a record whose hash is the folder's name."""
    record: Record | None = read_versioned(folder / RECORD)
    if not record or folder.is_symlink() or not isinstance(record.get("mtimes"), dict):
        return None
    return record if identify(record.get("files", {})) == folder.name else None


def records(home: Path) -> dict[Path, Record]:
    """Our artifacts in `home`, complete or not. Those of a later sparkfleet are not ours to touch."""
    found = {}
    for folder in sorted(home.glob("[!.]*")):
        with suppress(NewerFormat):
            if record := read_record(folder):
                found[folder] = record
    return found


def write_record(folder: Path, record: Record) -> None:
    write(folder / RECORD, json.dumps(record).encode())
