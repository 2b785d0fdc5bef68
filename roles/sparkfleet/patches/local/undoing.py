"""Plans taking one patch out of a local tree, without losing an edit or mixing two versions of a package."""

from sparkfleet.patches.kinds.catalog import Bundled
from sparkfleet.patches.kinds.diffs.diff import Diff
from sparkfleet.patches.local.ledger import START_AFRESH, Ledger, Record
from sparkfleet.patches.planning.planner import change_set, plan_series
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import ChangeSet, Edit
from sparkfleet.patches.tree.views import Tree
from sparkfleet.patches.verdicts import Outcome, Patch, Verdict


def undo_recorded(patch: Patch, record: Record, ledger: Ledger, tree: Tree) -> Outcome:
    for path in record.changes:
        later = [other for other in ledger.after(record) if path in other.changes]
        if later and tree.read(path) == later[-1].changes[path].after:
            raise Conflict(f"{later[-1].name} changed {path} after it. Revert both")
    if upgrade := ledger.upgrade(record):
        changes = _leftovers(record, ledger, tree, upgrade)
        if not changes:
            return Outcome(patch.name, Verdict.NOT_NEEDED, f"{upgrade}, which has nothing of it to take out")
        return Outcome(patch.name, Verdict.APPLIED, f"{upgrade}; what the upgrade left of it goes", changes)
    changes = _originals(record, ledger, tree)
    if not changes:
        return Outcome(patch.name, Verdict.NOT_NEEDED, "its files are already as they were before")
    return Outcome(patch.name, Verdict.APPLIED, "the saved originals take its place", changes)


def _originals(record: Record, ledger: Ledger, tree: Tree) -> ChangeSet:
    changes = {}
    for path, edit in record.changes.items():
        now = tree.read(path)
        if now == edit.before:
            continue
        if now != edit.after:
            raise Conflict(
                f"{path} has changed since it was applied, and reverting would lose that. "
                f"Undo the change, or {START_AFRESH}"
            )
        changes[path] = Edit(now, edit.before)
    if not record.versions:
        _check_same_package(record, ledger, changes)
    return changes


def _check_same_package(record: Record, ledger: Ledger, changes: ChangeSet) -> None:
    """For a record that names no version. A file that stays absent looks the same after any upgrade."""
    for path, edit in changes.items():
        if ledger.is_upstreams(record, path) and not ledger.installed.ships(path, edit.after):
            raise Conflict(
                f"the installed package comes with {path} as the patch left it, so the saved original is "
                f"of another version. To drop the record, {START_AFRESH}"
            )
        reinstalled = len(changes) < len(record.changes)
        if edit.before is None and reinstalled and not ledger.installed.ships(path, edit.after):
            raise Conflict(
                f"its other files have been replaced, perhaps by a version that has no {path}. "
                f"To drop the record, {START_AFRESH}"
            )


def _leftovers(record: Record, ledger: Ledger, tree: Tree, upgrade: str) -> ChangeSet:
    """An installer replaces the files that it knows, and leaves those that a patch added."""
    changes = {}
    for path, edit in record.changes.items():
        if tree.read(path) != edit.after or ledger.is_upstreams(record, path):
            continue
        ships_original = ledger.installed.ships(path, edit.before)
        if edit.after is None and ships_original is None:
            continue
        added = edit.before is None or any(_adds(other, path) for other in ledger.records)
        if not (ships_original or (added and ledger.installed.ships(path, None))):
            raise Conflict(f"{upgrade}, whose own {path} is not known. To be rid of it, {START_AFRESH}")
        changes[path] = Edit(edit.after, edit.before)
    return changes


def _adds(record: Record, path: str) -> bool:
    return path in record.changes and record.changes[path].before is None


def undo_unrecorded(patch: Patch, ledger: Ledger, tree: Tree, machine: str) -> Outcome:
    """Only a diff carries its own originals."""
    if isinstance(patch, Diff) and (changes := _reversed(patch, tree)):
        if all(ledger.installed.ships(path, edit.before) for path, edit in changes.items()):
            reason = "the installed package comes with its change, so there is nothing to revert"
            return Outcome(patch.name, Verdict.NOT_NEEDED, reason)
        return Outcome(patch.name, Verdict.APPLIED, "its hunks go in reverse", changes)
    if isinstance(patch, Bundled):
        [outcome] = plan_series(tree, [patch], machine).outcomes
        if outcome.verdict is Verdict.APPLIED:
            raise Conflict(
                "it was not applied to this tree by sparkfleet, so no originals are saved. "
                "Reinstall the package"
            )
    reason = "it is not on record as applied here, so there is nothing to revert"
    return Outcome(patch.name, Verdict.NOT_NEEDED, reason)


def _reversed(diff: Diff, tree: Tree) -> ChangeSet:
    """Raises Conflict only if the tree has the diff, and the diff cannot give the originals."""
    try:
        if diff.against(tree).verdict is not Verdict.APPLIED:
            return {}
    except Conflict:
        return {}
    found = diff.against(tree, undo=True)
    return change_set(tree, found.files, found.exact)
