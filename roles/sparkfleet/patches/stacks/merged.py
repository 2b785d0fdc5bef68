"""Finds the patches of a stack that a new version no longer needs, whatever their kind."""

from sparkfleet.patches.kinds.diffs.diff import Diff
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import ChangeSet
from sparkfleet.patches.tree.git import unified_diff
from sparkfleet.patches.tree.views import Tree
from sparkfleet.patches.verdicts import Verdict
from sparkfleet_runtime.errors import InputError

CAN_GO = (Verdict.APPLIED, Verdict.NOT_NEEDED)


def has_result(tree: Tree, changes: ChangeSet) -> bool:
    """Whether a tree has what a patch did to another version. A script cannot tell that by itself."""
    if not changes:
        return False
    try:
        return Diff("", "", unified_diff(changes)).against(tree).verdict is Verdict.APPLIED
    except (Conflict, InputError):
        return False
