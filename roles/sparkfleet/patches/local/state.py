"""The format of a local tree's state folder.

state.json lists the applied patches and, while files are being replaced, the change under way.
The contents that it refers to lie beside it, named by their hashes.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sparkfleet.patches.local.ledger import Record
from sparkfleet.patches.tree.files import Edit, File
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node import records
from sparkfleet_runtime.node.trees import access

FORMAT = 1
INDEX = access.INDEX

Reader = Callable[[Path], bytes]


def dump(applied: Sequence[Record], unfinished: Record | None) -> dict[str, File]:
    """The folder's files, in the order in which they must be written."""
    index = {
        "format": FORMAT,
        "applied": [_encode(record) for record in applied],
        "unfinished": unfinished and _encode(unfinished),
    }
    return {
        ".gitignore": File(b"*\n"),
        **contents(applied, unfinished),
        INDEX: File(json.dumps(index, indent=1).encode()),
    }


def contents(applied: Sequence[Record], unfinished: Record | None) -> dict[str, File]:
    """The saved files that these records refer to, by name."""
    edits = [edit for record in (*applied, unfinished) if record for edit in record.changes.values()]
    return {file.sha256: file for edit in edits for file in (edit.before, edit.after) if file}


def load(folder: Path, read: Reader = Path.read_bytes) -> tuple[list[Record], Record | None]:
    path = folder / INDEX
    try:
        content = read(path)
    except FileNotFoundError:
        return [], None
    try:
        index = records.parse(path, content, FORMAT)
        unfinished = index["unfinished"] and _decode(folder, index["unfinished"], read)
        return [_decode(folder, record, read) for record in index["applied"]], unfinished
    except records.NewerFormat as error:
        raise InputError(str(error)) from None
    except (ValueError, LookupError, TypeError, AttributeError, FileNotFoundError) as error:
        raise InputError(f"{path} is damaged ({error}). Reinstall the package and delete {folder}.") from None


def _encode(record: Record) -> dict[str, object]:
    files = {
        path: [
            file and {"sha256": file.sha256, "mode": f"{file.mode:o}"} for file in (edit.before, edit.after)
        ]
        for path, edit in record.changes.items()
    }
    names = {"name": record.name, "origin": record.origin, "digest": record.digest}
    circumstances = {"inputs": record.inputs, "versions": record.versions}
    return {**names, "files": files, "folders": record.folders, **circumstances}


def _decode(folder: Path, data: dict[str, Any], read: Reader) -> Record:
    changes = {
        path: Edit(_file(folder, old, read), _file(folder, new, read))
        for path, (old, new) in data["files"].items()
    }
    return Record(
        name=data["name"],
        origin=data["origin"],
        digest=data["digest"],
        changes=changes,
        folders=tuple(data["folders"]),
        inputs=data.get("inputs", ""),
        versions=dict(data.get("versions", {})),
    )


def _file(folder: Path, data: dict[str, str] | None, read: Reader) -> File | None:
    if data is None:
        return None
    file = File(read(folder / Path(data["sha256"]).name), int(data["mode"], 8))
    if file.sha256 != data["sha256"]:
        raise ValueError(f"the saved file {data['sha256']} has another hash")
    return file
