"""An operator's unified diff. It gives the tree that `git am` would, or a conflict."""

import hashlib
from dataclasses import dataclass, replace
from itertools import chain

from sparkfleet.patches.kinds.diffs.commits import Commit, new_paths, paths_of
from sparkfleet.patches.kinds.diffs.depth import commits_for
from sparkfleet.patches.kinds.diffs.fit import Fit
from sparkfleet.patches.kinds.diffs.scope import Scope, scope_of
from sparkfleet.patches.kinds.diffs.sections import Kind
from sparkfleet.patches.kinds.diffs.text import clean, read_pieces
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File
from sparkfleet.patches.tree.views import Subtree, Tree, check_path
from sparkfleet.patches.verdicts import Proposal, Target, Verdict
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.wording import some


@dataclass(frozen=True)
class Diff:
    name: str
    origin: str
    text: bytes
    subdir: str = ""

    @classmethod
    def from_saved(cls, name: str, origin: str, saved: bytes, subdir: str) -> "Diff":
        """Refuses what is no whole diff now, before any source is fetched for it."""
        diff = cls(name, origin, clean(name, saved), subdir)
        read_pieces(name, diff.text)
        return diff

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.subdir.encode() + b"\0" + self.text).hexdigest()

    def plan(self, target: Target) -> Proposal:
        return self.against(target.tree)

    def against(self, tree: Tree, undo: bool = False) -> Proposal:
        """With `undo`, an `applied` verdict comes with the files as they were before."""
        if not self.subdir:
            return self._against(tree, undo)
        if not tree.has_folder(self.subdir):
            raise InputError(f"{tree.location} has no folder {self.subdir}, which {self.name} is to run in.")
        proposal = self._against(Subtree(tree, self.subdir), undo)
        files = {f"{self.subdir}/{path}": file for path, file in proposal.files.items()}
        return replace(proposal, files=files)

    def _against(self, tree: Tree, undo: bool) -> Proposal:
        commits = commits_for(tree, read_pieces(self.name, self.text))
        for path in paths_of(commits):
            check_path(path)
        scope = scope_of(tree, commits, self.name)
        remark = ""
        if scope.left_out:
            remark = f"; left out, as no installed package uses them: {', '.join(scope.left_out)}"
        try:
            proposal = _verdict(tree, scope, undo)
        except Conflict as conflict:
            raise Conflict(f"{conflict}{remark}") from None
        return replace(proposal, reason=proposal.reason + remark)


def _verdict(tree: Tree, scope: Scope, undo: bool) -> Proposal:
    if not scope.histories:
        return Proposal(Verdict.NOT_APPLICABLE, "nothing of it is in this tree")
    left_out = set(scope.left_out)
    fits = [Fit(tree, history, left_out) for history in scope.histories]
    files: dict[str, File | None] = {}

    if all(fit.can_apply for fit in fits):
        for fit in fits:
            files.update(fit.changes())
    if files:
        offset = sum(fit.forward.offset for fit in fits)
        moved = f", {offset} lines from where they were made" if offset else ""
        return Proposal(Verdict.APPLIES, f"all hunks fit{moved}", files, exact=True)

    if all(fit.is_there for fit in fits):
        if undo:
            for fit in fits:
                files.update(fit.originals())
        return Proposal(Verdict.APPLIED, "its result is already there", files, exact=True)

    finds_a_file = any(any(fit.files.values()) for fit in fits)
    if not finds_a_file and not any(_adds_something(history, left_out) for history in scope.histories):
        missing = [history[0][0].old.path for history in scope.histories]
        return Proposal(Verdict.NOT_APPLICABLE, f"the tree has no {some(missing)}")
    raise Conflict(_explain(fits))


def _adds_something(history: list[Commit], left_out: set[str]) -> bool:
    """Whether it is more than a change to a file that the tree should have."""
    paths = paths_of(history)
    if new_paths(history).issuperset(paths) or left_out.intersection(paths):
        return True
    sections = chain.from_iterable(history)
    return any(section.obstacle or section.kind is Kind.COPY for section in sections)


def _explain(fits: list[Fit]) -> str:
    """Blames only the files that are wrong."""
    errors: list[str] = []
    there: list[str] = []
    ahead: list[str] = []
    for fit in fits:
        present = [path for path, file in fit.files.items() if file]
        if fit.can_apply:
            ahead += fit.changes()
        elif fit.is_there and present:
            there += present
        else:
            errors.append(fit.forward.error)
    if not errors:
        return (
            f"only a part of it is there: the change to {some(there)}, and not that to {some(ahead)}. "
            "Take the first out of the diff"
        )
    if there:
        errors.append(f"the change to {some(there)} is already there")
    return "; ".join(errors)
