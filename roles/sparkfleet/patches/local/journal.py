"""The only code that writes to a local tree. Its state folder lets the next run undo a killed one."""

import os
import shutil
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from sparkfleet.patches.local import state
from sparkfleet.patches.local.ledger import Record
from sparkfleet.patches.tree.files import ChangeSet, Edit, File
from sparkfleet.patches.tree.views import STATE_FOLDER, Folder, Overlay, Tree
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import disk, files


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
        for path, edit in changes.items():
            if self._tree.read(path) != edit.before:
                raise SparkfleetError(
                    f"{self._tree.location / path} was edited while the patches were planned. "
                    "Nothing was written. Run the command again."
                )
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
        """Removals go first, since a file may take the place of a folder."""
        for path, edit in changes.items():
            if edit.after is None:
                target = self._tree.locate(path)
                files.drop_bytecode(target)
                target.unlink()
                disk.flush(target.parent)
        refilled = _parents(path for path, edit in changes.items() if edit.after)
        for path in sorted(set(prune) - refilled, reverse=True):
            folder = self._tree.location / path
            if folder.is_dir() and not folder.is_symlink() and os.listdir(folder) in ([], ["__pycache__"]):
                shutil.rmtree(self._tree.locate(path))
        for path, edit in changes.items():
            if edit.after:
                target = self._tree.locate(path)
                # Before, in case this run is killed. And after, in case Python has imported it meanwhile.
                files.drop_bytecode(target)
                self._replace(target, edit.after)
                files.drop_bytecode(target)

    def _replace(self, target: Path, file: File) -> None:
        """By renaming, never by writing through: the old file may be a hard link into uv's cache."""
        _make_folder(target.parent)
        staged = self._folder / "staged"
        staged.unlink(missing_ok=True)
        with files.created(staged) as stream:
            stream.write(file.content)
            # A later write would clear the set-ID bits of the mode.
            stream.flush()
            owner = (target if target.exists() else target.parent).stat()
            with suppress(PermissionError):
                os.fchown(stream.fileno(), owner.st_uid, owner.st_gid)
            os.fchmod(stream.fileno(), file.mode)
        os.replace(staged, target)
        disk.flush(target.parent)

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
    parents = _parents(path for path, edit in changes.items() if edit.after)
    return tuple(sorted(parent for parent in parents if not tree.has_folder(parent)))


def vacated_folders(changes: ChangeSet) -> set[str]:
    """Those that lose a file. Python would still import one that is left empty, as a namespace package."""
    return _parents(path for path, edit in changes.items() if edit.after is None)


def _parents(paths: Iterable[str]) -> set[str]:
    return {str(parent) for path in paths for parent in Path(path).parents[:-1]}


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
