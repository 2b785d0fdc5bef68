"""Gives a diff one verdict, from how each of its files fits the tree."""

from sparkfleet.patches.kinds.diffs.commits import Commit, new_paths, paths_of
from sparkfleet.patches.kinds.diffs.fit import Fit
from sparkfleet.patches.kinds.diffs.scope import Scope
from sparkfleet.patches.kinds.diffs.sections import Kind
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File
from sparkfleet.patches.tree.views import Tree
from sparkfleet.patches.verdicts import Proposal, Verdict
from sparkfleet_runtime.wording import some


def judge(tree: Tree, scope: Scope, undo: bool) -> Proposal:
    """A diff applies whole, is there whole, or concerns nothing here. All else raises Conflict."""
    if not scope.histories:
        return Proposal(Verdict.NOT_APPLICABLE, "nothing of it is in this tree")
    left_out = set(scope.left_out)
    fits = [Fit(tree, history, left_out) for history in scope.histories]

    if all(fit.can_apply for fit in fits) and any(fit.changes() for fit in fits):
        return _applies(fits)
    if all(fit.is_applied for fit in fits):
        return _applied(fits, undo)

    finds_a_file = any(fit.present_paths() for fit in fits)
    if not finds_a_file and all(_only_changes_a_file(history, left_out) for history in scope.histories):
        missing = [paths_of(history)[0] for history in scope.histories]
        return Proposal(Verdict.NOT_APPLICABLE, f"the tree has no {some(missing)}")
    raise Conflict(_explain_conflict(fits))


def _applies(fits: list[Fit]) -> Proposal:
    files: dict[str, File | None] = {}
    offset = 0
    for fit in fits:
        files.update(fit.changes())
        offset += fit.forward.offset
    reason = "all hunks fit"
    if offset:
        reason += f", {offset} lines from where they were made"
    return Proposal(Verdict.APPLIES, reason, files, exact=True)


def _applied(fits: list[Fit], undo: bool) -> Proposal:
    files: dict[str, File | None] = {}
    if undo:
        for fit in fits:
            files.update(fit.originals())
    return Proposal(Verdict.APPLIED, "its result is already there", files, exact=True)


def _only_changes_a_file(history: list[Commit], left_out: set[str]) -> bool:
    """Whether the history brings nothing new, so that a tree without its file loses nothing."""
    paths = paths_of(history)
    if new_paths(history).issuperset(paths):
        return False
    if left_out.intersection(paths):
        return False
    for commit in history:
        for section in commit:
            if section.obstacle or section.kind is Kind.COPY:
                return False
    return True


def _explain_conflict(fits: list[Fit]) -> str:
    """Blames only the files that are wrong."""
    errors: list[str] = []
    applied: list[str] = []
    pending: list[str] = []
    for fit in fits:
        if fit.can_apply:
            pending.extend(fit.changes())
        elif fit.is_applied and fit.present_paths():
            applied.extend(fit.present_paths())
        else:
            errors.append(fit.forward.error)

    if not errors:
        return (
            f"only a part of it is there: the change to {some(applied)}, and not that to {some(pending)}. "
            "Take the first out of the diff"
        )
    if applied:
        errors.append(f"the change to {some(applied)} is already there")
    return "; ".join(errors)
