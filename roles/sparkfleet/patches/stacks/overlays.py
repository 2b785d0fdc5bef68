"""Keeps a stack's record of what its overlays replace."""

from sparkfleet.patches.kinds.overlay import OverlayFolder, fingerprint
from sparkfleet.patches.stacks.series import Planned, as_last_locked, is_overlay, plan_stack, tree_before
from sparkfleet.patches.tree.files import Edit
from sparkfleet.patches.tree.git import unified_diff
from sparkfleet.patches.tree.views import Tree
from sparkfleet.site.lock import former_pins
from sparkfleet.site.stack import Stack

_MOST_LINES = 60


def with_records(stack: Stack) -> Stack:
    """The stack with every overlay's files on record.

    A pin may have been edited by hand, so what is missing is taken from the version that is locked.
    """
    if not any(is_overlay(stack, entry) for entry in stack.patches):
        return stack
    locked = as_last_locked(stack)
    planned = plan_stack(locked, lock=former_pins(stack))
    entries = list(stack.patches)
    for place, entry in enumerate(entries):
        patch = planned[place].listed.patch
        if isinstance(patch, OverlayFolder):
            record = patch.record(tree_before(planned, place))
            entries[place] = entry.model_copy(update={"replaces": record})
    return stack.with_patches(entries)


def change_underneath(item: Planned, before: Tree, now: Tree) -> str:
    """What upstream did to the files that an overlay replaces, as a diff. Empty for another patch."""
    patch = item.listed.patch
    if not isinstance(patch, OverlayFolder):
        return ""
    changes = {}
    for path in patch.changed_underneath(now):
        # The record may be of a still older version.
        if fingerprint(before.read(path)) == patch.replaces[path]:
            changes[path] = Edit(before.read(path), now.read(path))
    lines = unified_diff(changes).decode(errors="replace").splitlines()
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"... and {len(lines) - _MOST_LINES} more lines"]
    return "\n".join(lines)
