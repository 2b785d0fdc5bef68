"""Check, apply and revert on a tree on this machine."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sparkfleet.patches import ledger
from sparkfleet.patches.catalog import Bundled
from sparkfleet.patches.diffs import Diff
from sparkfleet.patches.files import Edit
from sparkfleet.patches.journal import Journal, new_folders
from sparkfleet.patches.ledger import Record
from sparkfleet.patches.planner import Series, change_set, plan_series
from sparkfleet.patches.trees import STATE_FOLDER, Folder, Overlay, Tree, open_tree
from sparkfleet.patches.verdicts import Conflict, Outcome, Patch, Verdict
from sparkfleet_runtime.errors import InputError


def check(root: Path, patches: Sequence[Patch], machine: str) -> Series:
    if not root.is_dir():
        return plan_series(open_tree(root), patches, machine)
    with _opened(root, fcntl.LOCK_SH) as journal:
        return _plan(journal, patches, machine)


def apply(root: Path, patches: Sequence[Patch], machine: str) -> Series:
    """Writes the whole series or, if it does not fit, nothing."""
    with _opened(root, fcntl.LOCK_EX) as journal:
        journal.recover()
        series = _plan(journal, patches, machine)
        if series.fits and any(outcome.changes for outcome in series.outcomes):
            tree = journal.view()
            new = [
                Record(
                    patch.name,
                    patch.origin,
                    patch.digest,
                    outcome.changes,
                    new_folders(tree, outcome.changes),
                )
                for patch, outcome in zip(patches, series.outcomes, strict=True)
                if outcome.changes
            ]
            # A patch that applies again has outlived its old record: the package was reinstalled.
            kept = [
                old
                for old in journal.records
                if all(old.origin != r.origin and old.digest != r.digest for r in new)
            ]
            journal.commit(series.changes, kept + new)
        return series


def revert(root: Path, patches: Sequence[Patch], machine: str) -> Series:
    """Takes out all the patches or none. Its outcomes are in the order of the work: last applied first."""
    with _opened(root, fcntl.LOCK_EX) as journal:
        journal.recover()
        tree, records = Overlay(journal.view()), list(journal.records)
        outcomes, folders = [], set[str]()
        for patch in _last_applied_first(patches, records):
            record = ledger.find(records, patch)
            try:
                outcome = (
                    _undo(patch, record, records, tree) if record else _undo_unrecorded(patch, tree, machine)
                )
            except Conflict as conflict:
                outcome = Outcome(patch.name, Verdict.CONFLICT, str(conflict))
            if record and outcome.verdict is not Verdict.CONFLICT:
                records.remove(record)
                folders.update(record.folders)
            tree.files |= {path: edit.after for path, edit in outcome.changes.items()}
            outcomes.append(outcome)
        series = Series(tuple(outcomes))
        if series.fits and (series.changes or records != journal.records):
            journal.commit(series.changes, records, folders)
        return series


@contextmanager
def _opened(root: Path, lock: int) -> Iterator[Journal]:
    """A second run on the same tree waits for the first."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder that holds the package.")
    descriptor = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, lock)
        yield Journal(Folder(root))
    finally:
        os.close(descriptor)


def _plan(journal: Journal, patches: Sequence[Patch], machine: str) -> Series:
    tree = journal.view()
    return plan_series(tree, patches, machine, partial(ledger.recall, journal.records, tree))


def _last_applied_first(patches: Sequence[Patch], records: list[Record]) -> list[Patch]:
    def place(patch: Patch) -> int:
        record = ledger.find(records, patch)
        return records.index(record) if record else -1

    return sorted(patches, key=place)[::-1]


def _undo(patch: Patch, record: Record, records: list[Record], tree: Tree) -> Outcome:
    changes = {}
    for path, edit in record.changes.items():
        now = tree.read(path)
        later = [other for other in records[records.index(record) + 1 :] if path in other.changes]
        if later and now == later[-1].changes[path].after:
            raise Conflict(f"{later[-1].name} changed {path} after it. Revert both")
        if now not in (edit.before, edit.after):
            raise Conflict(
                f"{path} has changed since it was applied, and reverting would lose that. "
                f"Undo the change, or reinstall the package and delete {STATE_FOLDER}"
            )
        if now != edit.before:
            changes[path] = Edit(now, edit.before)
    if not changes:
        return Outcome(patch.name, Verdict.NOT_NEEDED, "its files are already as they were before")
    return Outcome(patch.name, Verdict.APPLIED, "the saved originals take its place", changes)


def _undo_unrecorded(patch: Patch, tree: Tree, machine: str) -> Outcome:
    """Only a diff carries its own originals."""
    try:
        if isinstance(patch, Diff) and (found := patch.against(tree, undo=True)).verdict is Verdict.APPLIED:
            return Outcome(
                patch.name, found.verdict, "its hunks go in reverse", change_set(tree, found.files)
            )
    except Conflict:
        pass
    if (
        isinstance(patch, Bundled)
        and plan_series(tree, [patch], machine).outcomes[0].verdict is Verdict.APPLIED
    ):
        raise Conflict(
            "it was not applied to this tree by sparkfleet, so no originals are saved. Reinstall the package"
        )
    return Outcome(
        patch.name, Verdict.NOT_NEEDED, "it is not on record as applied here, so there is nothing to revert"
    )
