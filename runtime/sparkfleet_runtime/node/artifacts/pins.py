"""The commit at which a cluster keeps a model from the Hub, however its branch moves."""

import hashlib
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import records
from sparkfleet_runtime.node.artifacts import store
from sparkfleet_runtime.node.artifacts.manifest import read_versioned
from sparkfleet_runtime.node.artifacts.pool import make_folder, writing
from sparkfleet_runtime.node.layout import Layout


class Pin(TypedDict):
    version: int
    revision: str  # as the inventory named it: a branch, a tag or a commit
    commit: str
    cluster: str
    serial: int  # It rises with each move, so that a node that was away cannot bring an old commit back.


def recall(layout: Layout, name: str) -> Pin | None:
    pin: Pin | None = read_versioned(_path(layout, name))
    if pin is None:
        return None
    is_whole = all(isinstance(pin.get(key), kind) for key, kind in Pin.__annotations__.items())
    return pin if is_whole else None


def keep(layout: Layout, name: str, pin: Pin) -> None:
    path = _path(layout, name)
    with writing():
        make_folder(path.parent)
        records.write(path, pin)


def _path(layout: Layout, name: str) -> Path:
    return store.home(layout) / ".pins" / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
