"""Check, apply and revert on a tree on this machine."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sparkfleet.patches.local.journal import Journal, new_folders, vacated_folders
from sparkfleet.patches.local.ledger import Ledger, Record, inputs_of, version_of
from sparkfleet.patches.local.undoing import undo_recorded, undo_unrecorded
from sparkfleet.patches.planning.planner import Series, plan_series
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Folder, Overlay, open_tree
from sparkfleet.patches.verdicts import Outcome, Patch, Verdict
from sparkfleet_runtime.errors import InputError


def check(root: Path, patches: Sequence[Patch], machine: str) -> Series:
    if not root.is_dir():
        return plan_series(open_tree(root), patches, machine)
    with _opened(root, fcntl.LOCK_SH) as journal:
        tree = journal.view()
        return plan_series(tree, patches, machine, partial(Ledger(journal.records, tree).recall, machine))


def apply(root: Path, patches: Sequence[Patch], machine: str) -> Series:
    """Writes the whole series or, if it does not fit, nothing."""
    with _opened(root, fcntl.LOCK_EX) as journal:
        journal.recover()
        tree = journal.view()
        ledger = Ledger(journal.records, tree)
        series = plan_series(tree, patches, machine, partial(ledger.recall, machine))
        if not series.fits:
            return series
        kept = list(journal.records)
        new = []
        for patch, outcome in zip(patches, series.outcomes, strict=True):
            if not outcome.changes:
                continue
            record = Record(
                name=patch.name,
                origin=patch.origin,
                digest=version_of(patch),
                changes=outcome.changes,
                folders=new_folders(tree, outcome.changes),
                inputs=inputs_of(patch, machine),
                versions=ledger.versions(outcome.changes),
            )
            new.append(record)
            # A patch that applies again has outlived its old record: the package was reinstalled.
            kept = [old for old in kept if old.origin != record.origin and old.digest != record.digest]
        if new:
            journal.commit(series.changes, kept + new, vacated_folders(series.changes))
        return series


def revert(root: Path, patches: Sequence[Patch], machine: str) -> Series:
    """Takes out all the patches or none. Its outcomes are in the order of the work: last applied first."""
    with _opened(root, fcntl.LOCK_EX) as journal:
        journal.recover()
        tree = Overlay(journal.view())
        ledger = Ledger(journal.records, journal.view())
        outcomes = []
        folders: set[str] = set()
        for patch in _last_applied_first(patches, ledger):
            record = ledger.find(patch)
            try:
                if record:
                    outcome = undo_recorded(patch, record, ledger, tree)
                    ledger.records.remove(record)
                    folders.update(record.folders)
                else:
                    outcome = undo_unrecorded(patch, ledger, tree, machine)
                    folders.update(vacated_folders(outcome.changes))
            except Conflict as conflict:
                outcome = Outcome(patch.name, Verdict.CONFLICT, str(conflict))
            tree.files |= {path: edit.after for path, edit in outcome.changes.items()}
            outcomes.append(outcome)
        series = Series(tuple(outcomes))
        if series.fits and (series.changes or ledger.records != journal.records):
            journal.commit(series.changes, ledger.records, folders)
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
        # Once pyinfra is imported, gevent may put the closing off, and the lock would outlast this block.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _last_applied_first(patches: Sequence[Patch], ledger: Ledger) -> list[Patch]:
    def place(patch: Patch) -> int:
        record = ledger.find(patch)
        return ledger.records.index(record) if record else -1

    return sorted(patches, key=place)[::-1]
