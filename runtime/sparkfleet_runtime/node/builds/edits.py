"""Applying a change set: check a hash, replace a file."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.builds.job import Edit
from sparkfleet_runtime.node.builds.store import digest


def unexpected(root: Path, edits: Sequence[Edit]) -> list[str]:
    """The files that are not the ones the patches were planned against."""
    return [edit["path"] for edit in edits if digest(_inside(root, edit["path"])) != edit["before"]]


def apply(root: Path, edits: Sequence[Edit]) -> None:
    if paths := unexpected(root, edits):
        raise SparkfleetError(
            f"{root / paths[0]} is not the file that the patches were planned against. "
            "Check that no two locked packages install it, and that the stack's machine is this node's."
        )
    for edit in edits:
        write(root, edit)


def write(root: Path, edit: Edit) -> None:
    path = _inside(root, edit["path"])
    files.drop_bytecode(path)
    if edit["after"] is None:
        path.unlink(missing_ok=True)
        return
    content = base64.b64decode(edit["content"])
    if hashlib.sha256(content).hexdigest() != edit["after"]:
        raise SparkfleetError(f"The patched {edit['path']} arrived damaged. Deploy again.")
    mode = edit["mode"] or (path.stat().st_mode if path.exists() else 0o644)
    # Never written through: uv's cache and other releases may hold the same file by a hard link.
    files.write(path, content, 0o755 if mode & 0o100 else 0o644)


def _inside(root: Path, relative: str) -> Path:
    path = root / relative
    if not path.resolve().is_relative_to(root.resolve()):
        raise SparkfleetError(f"A patch changes {relative}, which is outside its source. Correct the patch.")
    return path
