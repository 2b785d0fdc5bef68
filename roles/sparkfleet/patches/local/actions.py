"""Check, apply and revert: planned for any tree that has a journal, and carried out on this machine."""

import fcntl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sparkfleet.patches.local.journal import Journal, OnDisk, new_folders, vacated_folders
from sparkfleet.patches.local.ledger import Ledger, Record, inputs_of, version_of
from sparkfleet.patches.local.undoing import undo_recorded, undo_unrecorded
from sparkfleet.patches.planning.planner import Series, plan_series
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Overlay, Tree, open_tree
from sparkfleet.patches.verdicts import Outcome, Patch, Verdict
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.trees.access import locked


@dataclass(frozen=True)
class Update:
    """A planned series, with what the journal is to hold after it."""

    series: Series
    records: list[Record]
    prune: set[str]  # These folders go if it leaves them empty.

    def is_due(self, records: Sequence[Record]) -> bool:
        """Whether it has anything to write to a tree with these records."""
        return self.series.fits and bool(self.series.changes or self.records != list(records))


Planner = Callable[[Tree, Sequence[Record], Sequence[Patch], str], Update]


def check(root: Path, patches: Sequence[Patch], machine: str) -> Series:
    if not root.is_dir():
        return plan_series(open_tree(root), patches, machine)
    with _opened(root, fcntl.LOCK_SH) as journal:
        return plan_apply(journal.view(), journal.records, patches, machine).series


def apply(root: Path, patches: Sequence[Patch], machine: str) -> Series:
    """Writes the whole series or, if it does not fit, nothing."""
    return _carry_out(plan_apply, root, patches, machine)


def revert(root: Path, patches: Sequence[Patch], machine: str) -> Series:
    """Takes out all the patches or none. Its outcomes are in the order of the work: last applied first."""
    return _carry_out(plan_revert, root, patches, machine)


def plan_apply(tree: Tree, records: Sequence[Record], patches: Sequence[Patch], machine: str) -> Update:
    ledger = Ledger(records, tree)
    series = plan_series(tree, patches, machine, partial(ledger.recall, machine))
    kept = list(records)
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
    return Update(series, kept + new, vacated_folders(series.changes))


def plan_revert(tree: Tree, records: Sequence[Record], patches: Sequence[Patch], machine: str) -> Update:
    reverted = Overlay(tree)
    ledger = Ledger(records, tree)
    outcomes = []
    folders: set[str] = set()
    for patch in _last_applied_first(patches, ledger):
        record = ledger.find(patch)
        try:
            if record:
                outcome = undo_recorded(patch, record, ledger, reverted)
                ledger.records.remove(record)
                folders.update(record.folders)
            else:
                outcome = undo_unrecorded(patch, ledger, reverted, machine)
                folders.update(vacated_folders(outcome.changes))
        except Conflict as conflict:
            outcome = Outcome(patch.name, Verdict.CONFLICT, str(conflict), detail=conflict.detail)
        reverted.files |= {path: edit.after for path, edit in outcome.changes.items()}
        outcomes.append(outcome)
    return Update(Series(tuple(outcomes)), ledger.records, folders)


def _carry_out(plan: Planner, root: Path, patches: Sequence[Patch], machine: str) -> Series:
    with _opened(root, fcntl.LOCK_EX) as journal:
        journal.recover()
        update = plan(journal.view(), journal.records, patches, machine)
        if update.is_due(journal.records):
            journal.commit(update.series.changes, update.records, update.prune)
        return update.series


@contextmanager
def _opened(root: Path, lock: int) -> Iterator[Journal]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder that holds the package.")
    with locked(root, lock):
        yield Journal(OnDisk(root))


def _last_applied_first(patches: Sequence[Patch], ledger: Ledger) -> list[Patch]:
    def place(patch: Patch) -> int:
        record = ledger.find(patch)
        return ledger.records.index(record) if record else -1

    return sorted(patches, key=place)[::-1]
