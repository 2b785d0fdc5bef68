"""What a controller asks about a tree, in order to plan a patch without a copy of it."""

import fcntl
import hashlib
import os
import platform
import stat
from collections import deque
from pathlib import Path
from typing import Literal, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.trees.access import STATE_FOLDER, Linked, locate, locked
from sparkfleet_runtime.node.trees.writing import Content

# A listing goes on into subfolders until it has so many names, which spares most further calls.
_MOST_NAMES = 20_000

Kind = Literal["file", "folder", "link", "linked folder"]


class Opened(TypedDict):
    root: str  # With its links resolved.
    machine: str
    state: dict[str, bytes]  # The files of the state folder.


class Found(TypedDict):
    files: dict[str, Content | None]
    linked: dict[str, str]  # Why each of the other paths may not be read.


class Inventory(TypedDict):
    files: dict[str, list[int]]  # The size and the mode of each. A link to a file outside counts as one.
    links: dict[str, str]  # Where each link leads. It is empty for those that lead outside.


def open_tree(path: Path) -> Opened | None:
    """Returns None if there is nothing at that path."""
    if not path.exists():
        return None
    if not path.is_dir():
        raise SparkfleetError(f"{path} is not a folder. Give the folder that holds the package.")
    root = path.resolve()
    folder = root / STATE_FOLDER
    if folder.is_symlink():
        raise SparkfleetError(f"{folder} is a symbolic link. Remove it.")
    state = {}
    with locked(root, fcntl.LOCK_SH):
        if folder.is_dir():
            state = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
    return Opened(root=str(root), machine=platform.machine(), state=state)


def listings(root: Path, folders: list[str], ignored: list[str]) -> dict[str, dict[str, Kind]]:
    """Lists the first folder, and then as many as it may of the others and of those below them."""
    found: dict[str, dict[str, Kind]] = {}
    pending = deque(folders)
    count = 0
    while pending and count < _MOST_NAMES:
        current = pending.popleft()
        try:
            found[current] = _entries(root / current, ignored)
        except OSError:
            # It matters only if the patch looks there.
            if current == folders[0]:
                raise
            continue
        count += len(found[current])
        for name, kind in found[current].items():
            if kind == "folder":
                pending.append(os.path.join(current, name))
    return found


def read(root: Path, paths: list[str]) -> Found:
    found = Found(files={}, linked={})
    for path in paths:
        try:
            file = locate(root, path)
        except Linked as error:
            found["linked"][path] = str(error)
            continue
        found["files"][path] = None
        if file.is_file():
            found["files"][path] = Content(data=file.read_bytes(), mode=stat.S_IMODE(file.stat().st_mode))
    return found


def inventory(root: Path, ignored: list[str]) -> Inventory:
    found = Inventory(files={}, links={})
    pending = [""]
    while pending:
        folder = pending.pop()
        for name, kind in _entries(root / folder, ignored).items():
            path = os.path.join(folder, name)
            if kind == "folder":
                pending.append(path)
            else:
                _take_stock(found, root, path, kind)
    return found


def digests(root: Path, paths: list[str]) -> dict[str, str]:
    return {path: hashlib.sha256((root / path).read_bytes()).hexdigest() for path in paths}


def contents(root: Path, paths: list[str]) -> dict[str, bytes]:
    return {path: (root / path).read_bytes() for path in paths}


def _entries(folder: Path, ignored: list[str]) -> dict[str, Kind]:
    entries: dict[str, Kind] = {}
    for entry in list(os.scandir(folder)):
        if entry.name in ignored:
            continue
        if entry.is_symlink():
            entries[entry.name] = "linked folder" if os.path.isdir(entry.path) else "link"
        else:
            entries[entry.name] = "folder" if entry.is_dir() else "file"
    return entries


def _take_stock(found: Inventory, root: Path, path: str, kind: Kind) -> None:
    file = os.path.join(root, path)
    if kind != "file":
        real = Path(os.path.realpath(file))
        if real == root or root in real.parents:
            found["links"][path] = os.path.relpath(real, os.path.dirname(file))
            return
        found["links"][path] = ""
    if os.path.isfile(file):
        status = os.stat(file)
        found["files"][path] = [status.st_size, stat.S_IMODE(status.st_mode)]
