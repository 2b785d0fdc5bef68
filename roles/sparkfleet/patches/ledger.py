"""What was applied to a local tree: the record that `revert` needs, and that makes any script idempotent."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparkfleet.patches.diffs import Diff
from sparkfleet.patches.files import ChangeSet
from sparkfleet.patches.git import unified_diff
from sparkfleet.patches.scripts import Script
from sparkfleet.patches.trees import STATE_FOLDER, Tree
from sparkfleet.patches.verdicts import Conflict, Patch, Proposal, Verdict


@dataclass(frozen=True)
class Record:
    name: str
    origin: str
    digest: str
    changes: ChangeSet
    folders: tuple[str, ...] = ()  # those that it made


def find(records: Sequence[Record], patch: Patch) -> Record | None:
    """This patch's record or, failing that, the one of an earlier version of it."""
    same = [record for record in records if record.digest == patch.digest]
    return next(reversed(same or [record for record in records if record.origin == patch.origin]), None)


def recall(records: Sequence[Record], tree: Tree, patch: Patch) -> Proposal | None:
    """The verdict where the records decide it. Otherwise the patch looks at the tree itself."""
    record = find(records, patch)
    if record is None:
        return None
    later = records[records.index(record) + 1 :]
    changed = [path for path in record.changes if not _stands(record, later, tree, path)]
    whole = not changed or (isinstance(patch, Script) and _survives_edits(record, tree))
    if whole and record.digest != patch.digest:
        raise Conflict("another version of it is applied. Run `sparkfleet patch revert` on it first")
    if whole:
        return Proposal(Verdict.APPLIED, "it was applied here, and its result is unchanged")
    if isinstance(patch, Script) and len(changed) < len(record.changes):
        raise Conflict(
            f"it was applied here, but {changed[0]} has changed since, and a second run could apply the "
            f"rest twice. Revert it, or reinstall the package and delete {STATE_FOLDER}"
        )
    return None


def _stands(record: Record, later: Sequence[Record], tree: Tree, path: str) -> bool:
    """Whether the file is as the patch left it, or as later patches made it from that."""
    states = [record.changes[path].after]
    for other in later:
        if path in other.changes and other.changes[path].before == states[-1]:
            states.append(other.changes[path].after)
    now = tree.read(path)
    if now == record.changes[path].before and now != states[-1]:
        return False
    return now in states


def _survives_edits(record: Record, tree: Tree) -> bool:
    """Whether a script's change is still there in files that were edited elsewhere."""
    try:
        diff = Diff(record.name, record.origin, unified_diff(record.changes))
        return any(map(tree.read, record.changes)) and diff.against(tree).verdict is Verdict.APPLIED
    except Conflict:
        return False
