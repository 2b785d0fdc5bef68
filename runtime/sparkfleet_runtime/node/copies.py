"""Records that nothing can work out again. Each is sealed with its hash, and has a spare beside it.

The spare is written first, and read only if the record is damaged. So damage never brings back an older one.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sparkfleet_runtime.node import records
from sparkfleet_runtime.node.files import Disk
from sparkfleet_runtime.node.layout import USER

_SEAL = "sha256"


class Found(NamedTuple):
    record: Any  # None if neither copy can be read
    damage: list[str]  # a clause for each copy that is damaged


def spare_of(path: Path) -> Path:
    return path.with_suffix(".spare.json")


def write(disk: Disk, path: Path, record: Mapping[str, object]) -> None:
    sealed = {**record, _SEAL: _digest(record)}
    for copy in (spare_of(path), path):
        # Not for all to read: the engine's environment may hold secrets.
        records.write(copy, sealed, mode=0o640, group=USER, disk=disk)


def read(disk: Disk, path: Path, newest: int, unsealed_fields: frozenset[str] | None = None) -> Found:
    """`unsealed_fields` are those of format 1, if that had neither a seal nor a spare."""
    found = []
    missing = []
    damage: list[str] = []
    for copy in (path, spare_of(path)):
        try:
            record = records.read(copy, newest, disk=disk)
            is_unsealed = record["format"] == 1 and _SEAL not in record
            if is_unsealed and unsealed_fields and record.keys() >= unsealed_fields:
                return Found(record, damage)
            if record.pop(_SEAL, None) != _digest(record):
                raise records.Damaged("it does not match its hash")
            found.append(record)
        except FileNotFoundError:
            missing.append(f"{copy} is missing")
        except (records.Damaged, OSError) as error:
            damage.append(f"{copy} is damaged ({error})")
    if not found:
        return Found(None, damage)
    return Found(found[0], damage + missing)


def _digest(record: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(record).encode()).hexdigest()
