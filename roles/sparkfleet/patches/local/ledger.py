"""What was applied to a local tree: the record that `revert` needs, and that makes any script idempotent."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from sparkfleet.patches.kinds.diffs.diff import Diff
from sparkfleet.patches.kinds.overlay import OverlayFolder, fingerprint
from sparkfleet.patches.kinds.scripts.results import without_leftovers
from sparkfleet.patches.kinds.scripts.script import Script
from sparkfleet.patches.local.installed import Installed
from sparkfleet.patches.planning.planner import change_set
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import ChangeSet, File
from sparkfleet.patches.tree.git import unified_diff
from sparkfleet.patches.tree.scratch import Scratch
from sparkfleet.patches.tree.views import Overlay, Tree
from sparkfleet.patches.verdicts import Patch, Proposal, Target, Verdict
from sparkfleet_runtime.node.trees.access import STATE_FOLDER
from sparkfleet_runtime.wording import some

START_AFRESH = f"reinstall the package and delete {STATE_FOLDER}"


@dataclass(frozen=True)
class Record:
    """The first journals have neither `inputs` nor `versions`."""

    name: str
    origin: str
    digest: str
    changes: ChangeSet
    folders: tuple[str, ...] = ()  # those that it made
    inputs: str = ""  # the hash of all else that a script's result depends on
    versions: dict[str, str] = field(default_factory=dict)  # of the packages that it changed


def version_of(patch: Patch) -> str:
    return patch.version if isinstance(patch, Script | Diff) else patch.digest


def inputs_of(patch: Patch, machine: str) -> str:
    return hashlib.sha256(f"{patch.digest} {machine}".encode()).hexdigest()


class Ledger:
    """The records, read against the tree as the command found it."""

    def __init__(self, records: Sequence[Record], tree: Tree) -> None:
        self.records = list(records)
        self.installed = Installed(tree)
        self._tree = tree
        # A patch may itself change a version number, which is no upgrade.
        self._unpatched = self._without(self.records)

    def find(self, patch: Patch) -> Record | None:
        """This patch's record or, failing that, the one of a copy or of an earlier version of it."""
        copies = [record for record in self.records if record.digest == version_of(patch)]
        own = [record for record in copies if record.origin == patch.origin]
        earlier = [record for record in self.records if record.origin == patch.origin]
        found = own or copies or earlier
        return found[-1] if found else None

    def after(self, record: Record) -> list[Record]:
        return self.records[self.records.index(record) + 1 :]

    def versions(self, changes: ChangeSet) -> dict[str, str]:
        return self.installed.versions(self._unpatched, changes)

    def upgrade(self, record: Record) -> str:
        """Which version has taken the place of the one that the patch was applied to, if one has."""
        now = self.versions(record.changes)
        for package, then in record.versions.items():
            if now.get(package) != then:
                return (
                    f"it was applied to {then}, and the tree now holds {now.get(package, 'another version')}"
                )
        return ""

    def is_upstreams(self, record: Record, path: str) -> bool:
        """Whether the patch's result for this file is also what the package now comes with."""
        earlier = self.records[: self.records.index(record)]
        if any(path in other.changes for other in earlier) and not self.upgrade(record):
            # It may just have taken back what an earlier patch did.
            return False
        return bool(self.installed.ships(path, record.changes[path].after))

    def recall(self, machine: str, patch: Patch) -> Proposal | None:
        """The verdict where the records decide it. Otherwise the patch looks at the tree itself."""
        record = self.find(patch)
        if record is None:
            return None
        changed = [path for path in record.changes if not self._stands(record, path)]
        upgraded = self.upgrade(record)
        if upgraded:
            changed = [path for path in record.changes if path in changed or self.is_upstreams(record, path)]
        if isinstance(patch, Script):
            if changed and (upgraded or not self._survives_edits(record)):
                self._check_nothing_is_left(record, changed)
                return None
        elif changed or upgraded:
            if isinstance(patch, OverlayFolder) and record.digest == patch.digest:
                self._check_underneath(record)
            return None
        if record.digest != version_of(patch):
            raise Conflict("another version of it is applied. Run `sparkfleet patch revert` on it first")
        if isinstance(patch, Script) and (upgraded or record.inputs != inputs_of(patch, machine)):
            self._check_same_result(patch, record, machine)
        if isinstance(patch, Diff) and not record.inputs:
            self._check_whole(patch, record)
        return Proposal(Verdict.APPLIED, "it was applied here, and its result is unchanged")

    def _check_nothing_is_left(self, record: Record, changed: list[str]) -> None:
        """A script may run again only on files that hold none of its earlier work."""
        if len(changed) < len(record.changes):
            suspect = changed
        elif record.versions and not self.upgrade(record):
            suspect = [path for path in changed if not self._is_original(record, path)]
        else:
            return
        if suspect:
            raise Conflict(
                f"it was applied here, but {suspect[0]} has changed since, and a second run could apply "
                f"it twice. Revert it, or {START_AFRESH}"
            )

    def _check_underneath(self, record: Record) -> None:
        """An overlay's copies were made from the files that it replaced, and would undo any later change."""
        newer = []
        for path, edit in record.changes.items():
            now = fingerprint(self._unpatched.read(path))
            if now not in (fingerprint(edit.before), fingerprint(edit.after)):
                newer.append(path)
        if newer:
            raise Conflict(
                f"{some(newer)} changed underneath it, and replacing would undo that. "
                "Take that change into your copies"
            )

    def _is_original(self, record: Record, path: str) -> bool:
        now = self._unpatched.read(path)
        befores = [other.changes[path].before for other in self.records if path in other.changes]
        return now in befores or bool(self.installed.ships(path, now))

    def _check_same_result(self, script: Script, record: Record, machine: str) -> None:
        """Runs it on the files as they were, since only that shows whether what differs matters to it."""
        tree = self._before(record)
        scratch = Scratch(tree)
        try:
            changes = change_set(tree, script.run(Target(tree, machine, scratch)).files)
        finally:
            scratch.discard()
        # An earlier sparkfleet put a script's backups on record too.
        wanted = without_leftovers(tree, {path: edit.after for path, edit in record.changes.items()})
        if changes not in (record.changes, change_set(tree, wanted)):
            cause = (
                self.upgrade(record) or "it was applied with other switches, arguments, helpers or --machine"
            )
            raise Conflict(
                f"{cause}, and would now give another result. Run `sparkfleet patch revert` on it first"
            )

    def _check_whole(self, diff: Diff, record: Record) -> None:
        """The sparkfleet that wrote the first journals could leave out a part of a diff."""
        tree = self._before(record)
        found = diff.against(tree)
        if _contents(change_set(tree, found.files, found.exact)) != _contents(record.changes):
            raise Conflict(
                "an earlier sparkfleet applied only a part of it. "
                "Run `sparkfleet patch revert` on it, then apply it again"
            )

    def _before(self, record: Record) -> Overlay:
        tree = self._without(self.after(record))
        tree.files |= {path: edit.before for path, edit in record.changes.items()}
        return tree

    def _without(self, records: Sequence[Record]) -> Overlay:
        tree = Overlay(self._tree)
        for record in reversed(records):
            for path, edit in record.changes.items():
                if _holds(tree, path, edit.after):
                    tree.files[path] = edit.before
        return tree

    def _stands(self, record: Record, path: str) -> bool:
        """Whether the file is as the patch left it, or as later patches made it from that."""
        states = [record.changes[path].after]
        for other in self.after(record):
            if path in other.changes and other.changes[path].before == states[-1]:
                states.append(other.changes[path].after)
        now = self._tree.read(path)
        if now == record.changes[path].before and now != states[-1]:
            return False
        return now in states

    def _survives_edits(self, record: Record) -> bool:
        """Whether a script's change is still there in files that were edited elsewhere."""
        try:
            diff = Diff(record.name, record.origin, unified_diff(record.changes))
            if not any(map(self._tree.read, record.changes)):
                return False
            return diff.against(self._tree).verdict is Verdict.APPLIED
        except Conflict:
            return False


def _contents(changes: ChangeSet) -> dict[str, bytes | None]:
    return {path: edit.after.content if edit.after else None for path, edit in changes.items()}


def _holds(tree: Tree, path: str, file: File | None) -> bool:
    try:
        return tree.read(path) == file
    except Conflict:
        # It has become a link, which matters only to a patch that touches it.
        return False
