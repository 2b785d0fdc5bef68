"""Recognises a series that a tree already has, where its later diffs hide the results of earlier ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparkfleet.patches.kinds.diffs.diff import Diff
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Overlay, Tree
from sparkfleet.patches.verdicts import Patch, Verdict
from sparkfleet_runtime.errors import InputError


@dataclass(frozen=True)
class Merged:
    reason: str
    paths: frozenset[str]


def find_merged(tree: Tree, patches: Sequence[Patch]) -> dict[int, Merged]:
    """The diffs that can be taken out of the tree, last one first, by their place in the series."""
    earlier = Overlay(tree)
    merged = {}
    for index, patch in reversed(list(enumerate(patches))):
        if not isinstance(patch, Diff):
            continue
        try:
            proposal = patch.against(earlier, undo=True)
        except (Conflict, InputError):
            continue
        if proposal.verdict is Verdict.APPLIED:
            merged[index] = Merged(proposal.reason, frozenset(proposal.files))
            earlier.files.update(proposal.files)
    return merged
