"""Our manifest of an artifact: every file's size and sha256. Its hash is the artifact's id."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from sparkfleet_runtime.node import records

VERSION = 1
RECORD = ".sparkfleet-manifest.json"

# For each path, [bytes, sha256]. Ids are hashes of this form, so it stays; `size_of` and `digest_of` read it.
Files = dict[str, list[int | str]]


class Record(TypedDict):
    """The manifest as a node keeps it, in the artifact's folder."""

    version: int
    files: Files
    mtimes: dict[str, int]  # of the files that were sound when last hashed
    ctimes: NotRequired[dict[str, int]]  # of the same files; absent in older records


def identify(files: Files) -> str:
    text = json.dumps({"version": VERSION, "files": files}, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def size_of(files: Files, path: str) -> int:
    return int(files[path][0])


def digest_of(files: Files, path: str) -> str:
    return str(files[path][1])


def digests(files: Files) -> dict[str, str]:
    """Each path's hash."""
    return {path: digest_of(files, path) for path in files}


def sizes(files: Files) -> dict[str, int]:
    """Each hash's size in bytes. Equal files count once, since they move once."""
    return {digest_of(files, path): size_of(files, path) for path in files}


def read_versioned(path: Path) -> Any:
    """A manifest, or a note about an origin. None if it is missing or damaged."""
    return records.read_or_none(path, VERSION, key="version")


def read_record(folder: Path) -> Record | None:
    """Only a folder that we made has a record whose hash is the folder's name."""
    record: Record | None = read_versioned(folder / RECORD)
    if not record or folder.is_symlink() or not isinstance(record.get("mtimes"), dict):
        return None
    return record if identify(record.get("files", {})) == folder.name else None


def records_in(home: Path) -> dict[Path, Record]:
    """Our artifacts in `home`, complete or not. Those of a later sparkfleet are not ours to touch."""
    found = {}
    for folder in sorted(home.glob("[!.]*")):
        with suppress(records.NewerFormat):
            if record := read_record(folder):
                found[folder] = record
    return found


def write_record(folder: Path, record: Record) -> None:
    records.write(folder / RECORD, record, compact=True)
