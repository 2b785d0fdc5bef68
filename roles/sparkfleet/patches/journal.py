"""The only code that writes to a local tree. Its state folder lets the next run undo a killed one."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from sparkfleet.patches import state
from sparkfleet.patches.files import ChangeSet, Edit, File
from sparkfleet.patches.ledger import Record
from sparkfleet.patches.trees import STATE_FOLDER, Folder, Overlay, Tree
from sparkfleet_runtime.errors import InputError, SparkfleetError


class Journal:
    def __init__(self, tree: Folder) -> None:
        self._tree = tree
        self._folder = tree.location / STATE_FOLDER
        if self._folder.is_symlink():
            raise InputError(f"{self._folder} is a symbolic link. Remove it.")
        self.records, self.unfinished = state.load(self._folder)

    def view(self) -> Tree:
        """The tree as it is once a killed run's change has been undone."""
        return Overlay(self._tree, {path: edit.after for path, edit in self._undoing().items()})

    def recover(self) -> None:
        if self.unfinished:
            self._change(self._undoing(), self.unfinished.folders)
            self._save(self.records, None)
        self._tidy()

    def commit(self, changes: ChangeSet, records: Sequence[Record], prune: Iterable[str] = ()) -> None:
        """Make all the changes and keep `records`, or do neither. Folders in `prune` go if they are empty."""
        try:
            self._save(self.records, Record("", "", "", changes, new_folders(self._tree, changes)))
            self._change(changes, prune)
            self._save(records, None)
        except OSError as error:
            raise SparkfleetError(
                f"Cannot write to {self._tree.location}: {error}. {self._give_up()}"
            ) from None
        self._tidy()

    def _give_up(self) -> str:
        try:
            # The disk decides how far the run came.
            self.records, self.unfinished = state.load(self._folder)
            self.recover()
        except OSError:
            return "Remove the cause and run the command again, which first restores the tree."
        return "No patch is half applied. Remove the cause and run the command again."

    def _undoing(self) -> ChangeSet:
        changes = {}
        for path, edit in self.unfinished.changes.items() if self.unfinished else ():
            now = self._tree.read(path)
            if now not in (edit.before, edit.after):
                raise SparkfleetError(
                    f"{self._tree.location}: a run was interrupted, and {path} has been edited since. "
                    f"Undo that edit, or reinstall the package and delete {STATE_FOLDER}."
                )
            if now != edit.before:
                changes[path] = Edit(now, edit.before)
        return changes

    def _change(self, changes: ChangeSet, prune: Iterable[str]) -> None:
        for path, edit in changes.items():
            target = self._tree.locate(path)
            if edit.after is None:
                target.unlink()
                _sync(target.parent)
            else:
                self._replace(target, edit.after)
        for path in sorted(prune, reverse=True):
            folder = self._tree.locate(path)
            if folder.is_dir() and os.listdir(folder) in ([], ["__pycache__"]):
                shutil.rmtree(folder)

    def _replace(self, target: Path, file: File) -> None:
        """By renaming, never by writing through: the old file may be a hard link into uv's cache."""
        target.parent.mkdir(parents=True, exist_ok=True)
        staged = self._folder / "staged"
        staged.unlink(missing_ok=True)
        with staged.open("xb") as stream:
            stream.write(file.content)
            stream.flush()
            owner = (target if target.exists() else target.parent).stat()
            with suppress(PermissionError):
                os.fchown(stream.fileno(), owner.st_uid, owner.st_gid)
            os.fchmod(stream.fileno(), file.mode)
            os.fsync(stream.fileno())
        os.replace(staged, target)
        _sync(target.parent)

    def _save(self, records: Sequence[Record], unfinished: Record | None) -> None:
        for name, file in state.dump(records, unfinished).items():
            if name == state.INDEX or not (self._folder / name).exists():
                self._replace(self._folder / name, file)
        self.records, self.unfinished = list(records), unfinished

    def _tidy(self) -> None:
        """Leftovers do no harm, and the next run tries again."""
        needed = state.dump(self.records, None).keys() if self.records else set()
        with suppress(OSError):
            for name in set(os.listdir(self._folder)) - needed:
                (self._folder / name).unlink()
            if not self.records:
                self._folder.rmdir()


def new_folders(tree: Tree, changes: ChangeSet) -> tuple[str, ...]:
    parents = {
        str(parent) for path, edit in changes.items() if edit.after for parent in Path(path).parents[:-1]
    }
    return tuple(sorted(parent for parent in parents if not tree.has_folder(parent)))


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
