"""Our manifest of an artifact: every file's size and sha256. Its hash is the artifact's id."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

VERSION = 1
RECORD = ".sparkfleet-manifest.json"

Files = Mapping[str, Sequence[Any]]  # path -> (bytes, sha256)


class Record(TypedDict):
    """The manifest as a node keeps it, in the artifact's folder."""

    version: int
    files: Files
    mtimes: dict[str, int]  # of the files that were sound when last hashed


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
    """None if it is missing, damaged or of another version: all that we store can be worked out again."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return stored if isinstance(stored, dict) and stored.get("version") == VERSION else None


def read_record(folder: Path) -> Record | None:
    record: Record | None = read_versioned(folder / RECORD)
    sound = record and identify(record.get("files", {})) == folder.name and "mtimes" in record
    return record if sound else None
