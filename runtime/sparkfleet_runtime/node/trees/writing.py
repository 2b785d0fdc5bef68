"""The only code that writes to a patched tree. The journal decides what is written, and in which order."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import disk, files
from sparkfleet_runtime.node.trees.access import INDEX, STATE_FOLDER, locate


class Content(TypedDict):
    data: bytes
    mode: int


class Stamp(TypedDict):
    sha256: str
    mode: int


class Step(TypedDict):
    files: dict[str, Content | None]  # None removes the file.
    prune: list[str]  # These folders go if they are empty.
    saved: dict[str, Content]  # These go into the state folder afterwards, in their order.


class Transaction(TypedDict):
    expected: dict[str, Stamp | None]  # The files as they were planned against.
    index: str | None  # The sha256 that the journal's index had then.
    steps: list[Step]
    keep: list[str]  # What the state folder needs in the end.


def carry_out(root: Path, transaction: Transaction) -> None:
    """The caller holds the tree's lock. An OSError may leave a step half done."""
    _check_unchanged(root, transaction)
    for step in transaction["steps"]:
        _change(root, step["files"], step["prune"])
        for name, content in step["saved"].items():
            _replace(root, root / STATE_FOLDER / name, content)
    _tidy(root / STATE_FOLDER, transaction["keep"])


def parents(paths: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        folders.update(str(parent) for parent in Path(path).parents)
    return folders - {"."}


def _check_unchanged(root: Path, transaction: Transaction) -> None:
    remedy = "Nothing was written. Run the command again."
    index = _stamp(root / STATE_FOLDER / INDEX)
    if (index["sha256"] if index else None) != transaction["index"]:
        raise SparkfleetError(f"Another run patched {root} while the patches were planned. {remedy}")
    for path, expected in transaction["expected"].items():
        if _stamp(locate(root, path)) != expected:
            raise SparkfleetError(f"{root / path} was edited while the patches were planned. {remedy}")


def _stamp(path: Path) -> Stamp | None:
    if not path.is_file():
        return None
    return Stamp(sha256=hashlib.sha256(path.read_bytes()).hexdigest(), mode=stat.S_IMODE(path.stat().st_mode))


def _change(root: Path, wanted: dict[str, Content | None], prune: list[str]) -> None:
    """Removals go first, since a file may take the place of a folder."""
    for path, content in wanted.items():
        if content is None:
            target = locate(root, path)
            files.drop_bytecode(target)
            target.unlink()
            disk.flush(target.parent)
    refilled = parents(path for path, content in wanted.items() if content)
    for path in sorted(set(prune) - refilled, reverse=True):
        folder = root / path
        if folder.is_dir() and not folder.is_symlink() and os.listdir(folder) in ([], ["__pycache__"]):
            shutil.rmtree(locate(root, path))
    for path, content in wanted.items():
        if content:
            target = locate(root, path)
            # Before, in case this run is killed. And after, in case Python has imported it meanwhile.
            files.drop_bytecode(target)
            _replace(root, target, content)
            files.drop_bytecode(target)


def _replace(root: Path, target: Path, content: Content) -> None:
    """By renaming, never by writing through: the old file may be a hard link into uv's cache."""
    _make_folder(target.parent)
    staged = root / STATE_FOLDER / "staged"
    staged.unlink(missing_ok=True)
    with files.created(staged, 0o600) as stream:
        stream.write(content["data"])
        # A later write would clear the set-ID bits of the mode.
        stream.flush()
        owner = (target if target.exists() else target.parent).stat()
        with suppress(PermissionError):
            os.fchown(stream.fileno(), owner.st_uid, owner.st_gid)
        os.fchmod(stream.fileno(), content["mode"])
    os.replace(staged, target)
    disk.flush(target.parent)


def _make_folder(folder: Path) -> None:
    """Like its parent, so that under sudo or a strict umask the tree's owner can still use it."""
    if folder.is_dir():
        return
    _make_folder(folder.parent)
    parent = folder.parent.stat()
    folder.mkdir()
    with suppress(PermissionError):
        os.chown(folder, parent.st_uid, parent.st_gid, follow_symlinks=False)
    # Never so that others may write in it, as they may in /tmp.
    folder.chmod(stat.S_IMODE(parent.st_mode) & ~(stat.S_IWOTH | stat.S_ISVTX))


def _tidy(folder: Path, keep: list[str]) -> None:
    """Leftovers do no harm, and the next run tries again."""
    with suppress(OSError):
        for name in set(os.listdir(folder)) - set(keep):
            (folder / name).unlink()
        if not keep:
            folder.rmdir()
