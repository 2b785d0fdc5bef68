"""What lies in a model's folder."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from sparkfleet_runtime.artifact.files import ArtifactError

MOST_FILES = 10_000
_DEEPEST = 16
_LAYOUT_FOLDERS = ("layers", "retained")


@dataclass
class Tree:
    files: list[str] = field(default_factory=list)  # relative paths, with links that lead nowhere
    closed: list[str] = field(default_factory=list)  # folders that were not entered, each ending in a slash


def walk(root: Path, weights: Callable[[], Collection[str]]) -> Tree:
    """Leaves out hidden names: version control, download state and our own marks.

    A link to a folder may lead anywhere, so it is followed only to `weights`.
    """
    tree, pending, count = Tree(), [Path()], 0
    while pending:
        folder = pending.pop()
        if len(folder.parts) > _DEEPEST:
            raise ArtifactError(
                f"{root / folder}: over {_DEEPEST} folders deep. Name the model's own folder."
            )
        try:
            names = sorted(name for name in os.listdir(root / folder) if not name.startswith("."))
        except PermissionError:
            tree.closed.append(f"{folder}/")
            continue
        count += len(names)
        if count > MOST_FILES:
            raise ArtifactError(f"{root}: holds over {MOST_FILES:,} files. Name the model's own folder.")
        for name in names:
            path = folder / name
            if not os.path.isdir(root / path):
                tree.files.append(str(path))
            elif not (root / path).is_symlink() or _holds_weights(str(path), weights):
                pending.append(path)
            else:
                tree.closed.append(f"{path}/")
    return tree


def _holds_weights(folder: str, weights: Callable[[], Collection[str]]) -> bool:
    return folder in _LAYOUT_FOLDERS or any(path.startswith(f"{folder}/") for path in weights())
