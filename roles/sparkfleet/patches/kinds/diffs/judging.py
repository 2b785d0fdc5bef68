"""Gives a diff one verdict, from how each of its files fits the tree."""

from contextlib import suppress
from dataclasses import replace

from sparkfleet.patches.kinds.diffs.acceptance import Acceptance
from sparkfleet.patches.kinds.diffs.commits import Commit, new_paths, paths_of
from sparkfleet.patches.kinds.diffs.drafts import Finding
from sparkfleet.patches.kinds.diffs.fit import Fit
from sparkfleet.patches.kinds.diffs.lines import REMOVED
from sparkfleet.patches.kinds.diffs.reconstruction import Reconstruction
from sparkfleet.patches.kinds.diffs.scope import Scope
from sparkfleet.patches.kinds.diffs.sections import Kind
from sparkfleet.patches.kinds.diffs.showing import show_findings, show_landings
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File
from sparkfleet.patches.tree.views import Tree
from sparkfleet.patches.verdicts import Proposal, Verdict
from sparkfleet_runtime.wording import some

_MOST_ERRORS = 10


def judge(tree: Tree, scope: Scope, acceptance: Acceptance, undo: bool) -> Proposal:
    """A diff applies whole, is there whole, or concerns nothing here. All else raises Conflict."""
    if not scope.histories:
        return Proposal(Verdict.NOT_APPLICABLE, "nothing of it is in this tree")
    left_out = set(scope.left_out)
    fits = [Fit(tree, history, left_out) for history in scope.histories]
    loose_fits = [Fit(tree, history, left_out, loose=True) for history in scope.histories]

    # This goes first, since a diff that was placed with fuzz may well fit a second time.
    if acceptance.has_result(_files_of(fits)):
        originals = _accepted_originals(loose_fits, acceptance) if undo else {}
        return Proposal(Verdict.APPLIED, "its accepted result is already there", originals, exact=True)
    if all(fit.can_apply for fit in fits) and any(fit.changes() for fit in fits):
        return _applies(fits)
    if all(fit.is_applied for fit in fits):
        return _applied(fits, undo)

    finds_a_file = any(fit.present_paths() for fit in fits)
    if not finds_a_file and all(_only_changes_a_file(history, left_out) for history in scope.histories):
        missing = [paths_of(history)[0] for history in scope.histories]
        return Proposal(Verdict.NOT_APPLICABLE, f"the tree has no {some(missing)}")
    if all(map(_could_land, loose_fits)) and any(fit.forward.doubtful for fit in loose_fits):
        return _applies_if_accepted(loose_fits, acceptance)
    raise Conflict(_explain_conflict(fits), _show_conflict(fits, left_out))


def _could_land(fit: Fit) -> bool:
    """With fuzz, undoing a mere removal fits nearly anywhere, so it is no sign that the removal was made."""
    if fit.can_apply:
        return True
    doubtful = [landing.hunk for _, landing in fit.backward.doubtful]
    only_removals = bool(doubtful) and all(mark != REMOVED for hunk in doubtful for mark, _ in hunk.lines)
    return only_removals and bool(fit.forward.doubtful)


def _accepted_originals(fits: list[Fit], acceptance: Acceptance) -> dict[str, File | None]:
    """The id covers the files before and after, so only the exact originals give it."""
    now = _files_of(fits)
    originals = _applied(fits, undo=True).files
    if acceptance.id_of(now | originals, now) not in acceptance.ids:
        raise Conflict(
            "too little of its context is there to tell where its hunks were. Reinstall the package"
        )
    return originals


def _applies_if_accepted(fits: list[Fit], acceptance: Acceptance) -> Proposal:
    proposal = _applies(fits)
    before = _files_of(fits)
    placement_id = acceptance.id_of(before, before | proposal.files)
    if placement_id in acceptance.ids:
        return replace(proposal, reason=f"its hunks land where that was accepted ({placement_id})")
    doubtful = [landing for fit in fits for landing in fit.forward.doubtful]
    path, first = doubtful[0]
    reason = (
        f"{path}: the hunk at line {first.hunk.old_start} would land at line {first.start + 1}, "
        f"but {first.doubt}. Check the placement, and accept it as {placement_id}"
    )
    if acceptance.ids:
        reason += "; what is accepted so far is for other files or another diff"
    raise Conflict(reason, show_landings(doubtful, placement_id))


def _files_of(fits: list[Fit]) -> dict[str, File | None]:
    files: dict[str, File | None] = {}
    for fit in fits:
        files.update(fit.files)
    return files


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
    if len(errors) > _MOST_ERRORS:
        errors[_MOST_ERRORS:] = [f"and {len(errors) - _MOST_ERRORS} more"]
    return "; ".join(errors)


def _show_conflict(fits: list[Fit], left_out: set[str]) -> str:
    findings: list[Finding] = []
    merged_files: list[str] = []
    for fit in fits:
        if fit.can_apply:
            continue
        if fit.is_applied:
            merged_files += fit.present_paths() or list(fit.files)
        elif fit.present_paths():
            # The reason says all that is known of a change that has no text.
            with suppress(Conflict):
                findings += Reconstruction(fit.history, fit.files, left_out).findings
    return show_findings(findings, merged_files)
