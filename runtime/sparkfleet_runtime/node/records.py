"""Reads and writes the JSON files that carry the number of their format.

A file of a later format is refused whoever reads it, since treating it as damaged would overwrite it.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import disk as real_disk
from sparkfleet_runtime.node import files


class NewerFormat(SparkfleetError):
    """A later sparkfleet wrote the file, so it is neither read nor replaced."""


class Damaged(ValueError):
    """The file is no record. Each reader knows the remedy, so none lets this reach the user."""


class NotJson(Damaged):
    """The file cannot be parsed at all."""


def read(path: Path, newest: int, *, key: str = "format", disk: files.Disk = real_disk) -> Any:
    """The JSON object in the file, whose `key` holds a format from 1 to `newest`.

    The caller checks the other fields. Raises `Damaged`, `NewerFormat` or `OSError`.
    """
    return parse(path, disk.read(path), newest, key=key)


def parse(path: Path, content: bytes, newest: int, *, key: str = "format") -> Any:
    """As `read`, for a file whose content has been fetched."""
    try:
        record = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise NotJson(str(error)) from None
    found = record.get(key) if isinstance(record, dict) else None
    if not isinstance(found, int) or found < 1:
        raise Damaged(f"it names no {key}")
    if found > newest:
        raise NewerFormat(
            f"{path} has format {found}, and this sparkfleet reads {newest}. Upgrade sparkfleet."
        )
    return record


def read_or_none(path: Path, newest: int, *, key: str = "format") -> Any:
    """For a record that can be worked out again, so that a damaged one is as good as none."""
    try:
        return read(path, newest, key=key)
    except (OSError, Damaged):
        return None


def write(
    path: Path,
    record: Mapping[str, object],
    *,
    compact: bool = False,
    mode: int = 0o644,
    group: str | None = None,
    disk: files.Disk = real_disk,
) -> None:
    """Replaces the file in one step. `compact` is for long lists of files, which are slow to indent."""
    text = json.dumps(record, indent=None if compact else 1)
    files.write(path, text + "\n", mode, group, disk)
