"""Plans a series of patches against a tree. Nothing here writes to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from sparkfleet.patches.kinds.diffs.diff import Diff
from sparkfleet.patches.planning import soundness
from sparkfleet.patches.planning.compiled import NO_STACK, Installation, check_effect
from sparkfleet.patches.planning.merged import Merged, find_merged
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import ChangeSet, Edit, File, keep_endings
from sparkfleet.patches.tree.scratch import Scratch
from sparkfleet.patches.tree.views import Overlay, Tree
from sparkfleet.patches.verdicts import Outcome, Patch, Proposal, Target, Verdict

MACHINES = {"arm64": "aarch64", "amd64": "x86_64"}

# Answers for a patch that a local tree's records know, and None for the others.
Recall = Callable[[Patch], Proposal | None]


@dataclass(frozen=True)
class Series:
    outcomes: tuple[Outcome, ...]

    @property
    def fits(self) -> bool:
        return all(outcome.verdict is not Verdict.CONFLICT for outcome in self.outcomes)

    @property
    def changes(self) -> ChangeSet:
        """The net effect of all its patches."""
        net: ChangeSet = {}
        for outcome in self.outcomes:
            for path, edit in outcome.changes.items():
                net[path] = Edit(net.get(path, edit).before, edit.after)
        return {path: edit for path, edit in sorted(net.items()) if edit.before != edit.after}


def plan_series(
    tree: Tree,
    patches: Sequence[Patch],
    machine: str,
    recall: Recall = lambda _: None,
    installation: Installation = NO_STACK,
) -> Series:
    """Each patch sees the results of those before it, except of those that conflict."""
    planner = _Planner(tree, patches, MACHINES.get(machine, machine), recall, installation)
    series = planner.plan()
    if misfits := _misfit_diffs(patches, series):
        merged = find_merged(tree, patches)
        if not misfits.isdisjoint(merged):
            planner.merged = merged
            series = planner.plan()
    python = installation.python
    # Only the end result must be sound: one patch may use a name that the next one imports.
    while faults := soundness.gained(series.changes, python):
        blamed = [_blame(series, path, key, python) for path, key in faults]
        first = min(index for index, _ in blamed)
        planner.unsound[first] = "; ".join(reason for index, reason in blamed if index == first)
        series = planner.plan()
    return series


def _misfit_diffs(patches: Sequence[Patch], series: Series) -> set[int]:
    """Those that may fail only because the tree already has another diff of the series."""
    diffs = [index for index, patch in enumerate(patches) if isinstance(patch, Diff)]
    if len(diffs) < 2:
        return set()
    failed = (Verdict.CONFLICT, Verdict.NOT_APPLICABLE)
    return {index for index in diffs if series.outcomes[index].verdict in failed}


@dataclass
class _Planner:
    tree: Tree
    patches: Sequence[Patch]
    machine: str
    recall: Recall
    installation: Installation
    # What earlier rounds found out, by the patch's place.
    unsound: dict[int, str] = field(default_factory=dict)
    merged: dict[int, Merged] = field(default_factory=dict)

    def plan(self) -> Series:
        overlay = Overlay(self.tree)
        target = Target(overlay, self.machine, Scratch(overlay))
        outcomes: list[Outcome] = []
        done: dict[str, ChangeSet] = {}
        try:
            for index, patch in enumerate(self.patches):
                if index in self.unsound:
                    outcome = Outcome(patch.name, Verdict.CONFLICT, self.unsound[index])
                elif patch.digest in done and _still_stands(patch, done[patch.digest], overlay):
                    outcome = Outcome(patch.name, Verdict.APPLIED, "the series has the same patch earlier")
                else:
                    outcome = self._outcome(index, target, overlay)
                if outcome.changes:
                    done[patch.digest] = outcome.changes
                overlay.files |= {path: edit.after for path, edit in outcome.changes.items()}
                outcomes.append(outcome)
        finally:
            target.scratch.discard()
        return Series(tuple(outcomes))

    def _outcome(self, index: int, target: Target, overlay: Overlay) -> Outcome:
        patch = self.patches[index]
        try:
            proposal = self.recall(patch) or self._as_merged(index, overlay) or patch.plan(target)
            changes = change_set(overlay, proposal.files, proposal.exact)
            check_effect(overlay, changes, self.installation)
        except Conflict as conflict:
            return Outcome(patch.name, Verdict.CONFLICT, str(conflict), detail=conflict.detail)
        if proposal.verdict is Verdict.APPLIES and not changes:
            reason = "it changes nothing, or only line endings, which are kept"
            return Outcome(patch.name, Verdict.NOT_APPLICABLE, reason)
        return Outcome(patch.name, proposal.verdict, proposal.reason, changes)

    def _as_merged(self, index: int, overlay: Overlay) -> Proposal | None:
        """What was found on the bare tree holds only for files that no earlier patch has changed."""
        merged = self.merged.get(index)
        if merged and merged.paths.isdisjoint(overlay.files):
            return Proposal(Verdict.APPLIED, merged.reason)
        return None


def _still_stands(patch: Patch, changes: ChangeSet, tree: Tree) -> bool:
    """Whether a patch that is listed twice has nothing left to do. One in between may have undone it."""
    if isinstance(patch, Diff):
        return all(tree.read(path) == edit.after for path, edit in changes.items())
    return all(tree.read(path) != edit.before for path, edit in changes.items())


def change_set(tree: Tree, wanted: dict[str, File | None], exact: bool = False) -> ChangeSet:
    """Unless `exact`, each file keeps its line endings."""
    changes = {}
    for path, after in sorted(wanted.items()):
        before = tree.read(path)
        if after and not before:
            _check_room(tree, path, wanted)
        if after and before and not exact:
            after = replace(after, content=keep_endings(before.content, after.content))
        if before != after:
            changes[path] = Edit(before, after)
    return changes


def _check_room(tree: Tree, path: str, wanted: dict[str, File | None]) -> None:
    if tree.has_folder(path):
        raise Conflict(f"{path} is a folder, and would become a file")
    for parent in map(str, PurePosixPath(path).parents[:-1]):
        if wanted.get(parent) or (not tree.has_folder(parent) and tree.read(parent)):
            raise Conflict(f"{parent} is a file, and would become a folder")


def _blame(series: Series, path: str, key: str, python: str) -> tuple[int, str]:
    """The patch that brought in a fault of the end result, and the fault as that patch left it."""
    edits = [
        (index, outcome.changes[path])
        for index, outcome in enumerate(series.outcomes)
        if path in outcome.changes
    ]
    for index, edit in reversed(edits):
        if key not in soundness.faults(path, edit.before, python):
            return index, soundness.faults(path, edit.after, python)[key]
    index, edit = edits[0]
    hint = "nor did it before; if its syntax is newer than sparkfleet's Python, run sparkfleet on a newer one"
    return index, f"{soundness.faults(path, edit.after, python)[key]}, {hint}"
