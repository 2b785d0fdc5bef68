"""Turns a change of a tree into steps after any of which the next run can undo a killed one."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from sparkfleet.patches.local import state
from sparkfleet.patches.local.ledger import Record
from sparkfleet.patches.tree.files import ChangeSet, Edit, File
from sparkfleet.patches.tree.views import Folder, Overlay, Tree
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node.trees import writing
from sparkfleet_runtime.node.trees.access import STATE_FOLDER
from sparkfleet_runtime.node.trees.writing import Content, Stamp, Step, Transaction


class Storage(Protocol):
    """Where a tree lies: on this machine, or on a host."""

    @property
    def tree(self) -> Tree: ...

    def read_state(self, name: str) -> bytes:
        """Reads a file of the state folder, or raises FileNotFoundError."""

    def write(self, transaction: Transaction) -> None:
        """Raises OSError if the disk fails, and SparkfleetError if the tree is not as it was expected."""


class OnDisk:
    """A tree on this machine, whose lock the caller holds."""

    def __init__(self, root: Path) -> None:
        self.tree = Folder(root)
        self._folder = self.tree.location / STATE_FOLDER
        if self._folder.is_symlink():
            raise InputError(f"{self._folder} is a symbolic link. Remove it.")

    def read_state(self, name: str) -> bytes:
        return (self._folder / name).read_bytes()

    def write(self, transaction: Transaction) -> None:
        writing.carry_out(self.tree.location, transaction)


class Journal:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._tree = storage.tree
        self._load()

    def view(self) -> Tree:
        """The tree as it is once a killed run's change has been undone."""
        return Overlay(self._tree, {path: edit.after for path, edit in self._undoing().items()})

    def recover(self) -> None:
        changes = self._undoing()
        steps = []
        if self.unfinished:
            steps.append(_step(changes, self.unfinished.folders, self._to_save(self.records, None)))
        self._write(changes, steps, self.records)
        self._load()

    def commit(self, changes: ChangeSet, records: Sequence[Record], prune: Iterable[str] = ()) -> None:
        """Make all the changes and keep `records`, or do neither. Folders in `prune` go if they are empty.

        It comes after `recover`, and is the last use of this journal.
        """
        under_way = Record("", "", "", changes, new_folders(self._tree, changes))
        begin = _step({}, (), self._to_save(self.records, under_way))
        finish = _step(changes, prune, self._to_save(records, None, also_held=begin["saved"]))
        try:
            self._write(changes, [begin, finish], records)
        except OSError as error:
            raise SparkfleetError(
                f"Cannot write to {self._tree.location}: {error}. {self._give_up()}"
            ) from None

    def _load(self) -> None:
        # The hash comes first, so that a run which writes in between is noticed.
        try:
            self._index: str | None = hashlib.sha256(self._storage.read_state(state.INDEX)).hexdigest()
        except FileNotFoundError:
            self._index = None
        folder = self._tree.location / STATE_FOLDER
        self.records, self.unfinished = state.load(folder, lambda path: self._storage.read_state(path.name))

    def _give_up(self) -> str:
        try:
            # The disk decides how far the run came.
            self._load()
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

    def _to_save(
        self, records: Sequence[Record], unfinished: Record | None, also_held: Iterable[str] = ()
    ) -> dict[str, File]:
        """The state folder's files, without the contents that it holds already."""
        held = state.contents(self.records, self.unfinished).keys() | also_held
        files = state.dump(records, unfinished)
        return {name: file for name, file in files.items() if name == state.INDEX or name not in held}

    def _write(self, changes: ChangeSet, steps: list[Step], records: Sequence[Record]) -> None:
        expected = {path: _stamp(edit.before) for path, edit in changes.items()}
        keep = list(state.dump(records, None)) if records else []
        self._storage.write(Transaction(expected=expected, index=self._index, steps=steps, keep=keep))


def new_folders(tree: Tree, changes: ChangeSet) -> tuple[str, ...]:
    parents = writing.parents(path for path, edit in changes.items() if edit.after)
    return tuple(sorted(parent for parent in parents if not tree.has_folder(parent)))


def vacated_folders(changes: ChangeSet) -> set[str]:
    """Those that lose a file. Python would still import one that is left empty, as a namespace package."""
    return writing.parents(path for path, edit in changes.items() if edit.after is None)


def _step(changes: ChangeSet, prune: Iterable[str], saved: dict[str, File]) -> Step:
    return Step(
        files={path: _content(edit.after) if edit.after else None for path, edit in changes.items()},
        prune=sorted(prune),
        saved={name: _content(file) for name, file in saved.items()},
    )


def _content(file: File) -> Content:
    return Content(data=file.content, mode=file.mode)


def _stamp(file: File | None) -> Stamp | None:
    return Stamp(sha256=file.sha256, mode=file.mode) if file else None
