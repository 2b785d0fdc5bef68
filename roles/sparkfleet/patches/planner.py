"""Plans a series of patches against a tree. Nothing here writes to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from sparkfleet.patches import soundness
from sparkfleet.patches.files import ChangeSet, Edit, File, keep_endings
from sparkfleet.patches.scratch import Scratch
from sparkfleet.patches.trees import Overlay, Tree
from sparkfleet.patches.verdicts import Conflict, Outcome, Patch, Proposal, Target, Verdict

_MACHINES = {"arm64": "aarch64", "amd64": "x86_64"}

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
    tree: Tree, patches: Sequence[Patch], machine: str, recall: Recall = lambda _: None
) -> Series:
    """Each patch sees the results of those before it, except of those that conflict."""
    unsound: dict[int, str] = {}
    while True:
        series = _plan(tree, patches, _MACHINES.get(machine, machine), recall, unsound)
        # Only the end result must be sound: one patch may use a name that the next one imports.
        blamed = [_blame(series, path, key) for path, key in soundness.gained(series.changes)]
        if not blamed:
            return series
        first = min(index for index, _ in blamed)
        unsound[first] = "; ".join(reason for index, reason in blamed if index == first)


def _plan(
    tree: Tree, patches: Sequence[Patch], machine: str, recall: Recall, unsound: dict[int, str]
) -> Series:
    overlay = Overlay(tree)
    target = Target(overlay, machine, Scratch(overlay))
    outcomes: list[Outcome] = []
    done: set[str] = set()
    try:
        for index, patch in enumerate(patches):
            if index in unsound:
                outcome = Outcome(patch.name, Verdict.CONFLICT, unsound[index])
            elif patch.digest in done:
                outcome = Outcome(patch.name, Verdict.APPLIED, "the series has the same patch earlier")
            else:
                outcome = _outcome(patch, target, recall)
            if outcome.changes:
                done.add(patch.digest)
            overlay.files |= {path: edit.after for path, edit in outcome.changes.items()}
            outcomes.append(outcome)
    finally:
        target.scratch.discard()
    return Series(tuple(outcomes))


def _outcome(patch: Patch, target: Target, recall: Recall) -> Outcome:
    try:
        proposal = recall(patch) or patch.plan(target)
        changes = change_set(target.tree, proposal.files)
    except Conflict as conflict:
        return Outcome(patch.name, Verdict.CONFLICT, str(conflict))
    if proposal.verdict is Verdict.APPLIES and not changes:
        return Outcome(
            patch.name, Verdict.NOT_APPLICABLE, "it changes nothing, or only line endings, which are kept"
        )
    return Outcome(patch.name, proposal.verdict, proposal.reason, changes)


def change_set(tree: Tree, wanted: dict[str, File | None]) -> ChangeSet:
    changes = {}
    for path, after in sorted(wanted.items()):
        before = tree.read(path)
        if before and after:
            after = replace(after, content=keep_endings(before.content, after.content))
        elif after:
            _check_room(tree, path)
        if before != after:
            changes[path] = Edit(before, after)
    return changes


def _check_room(tree: Tree, path: str) -> None:
    if tree.has_folder(path):
        raise Conflict(f"{path} is a folder, and would become a file")
    for parent in map(str, PurePosixPath(path).parents[:-1]):
        if not tree.has_folder(parent) and tree.read(parent):
            raise Conflict(f"{parent} is a file, and would become a folder")


def _blame(series: Series, path: str, key: str) -> tuple[int, str]:
    """The patch that brought in a fault of the end result, and the fault as that patch left it."""
    edits = [
        (index, outcome.changes[path])
        for index, outcome in enumerate(series.outcomes)
        if path in outcome.changes
    ]
    for index, edit in reversed(edits):
        if key not in soundness.faults(path, edit.before):
            return index, soundness.faults(path, edit.after)[key]
    index, edit = edits[0]
    hint = "nor did it before; if its syntax is newer than sparkfleet's Python, run sparkfleet on a newer one"
    return index, f"{soundness.faults(path, edit.after)[key]}, {hint}"
