"""Works out the files that a diff was made for, from a tree that has moved on and the diff's own text."""

from collections.abc import Mapping

from sparkfleet.patches.kinds.diffs.commits import Commit
from sparkfleet.patches.kinds.diffs.drafts import Draft, Finding
from sparkfleet.patches.kinds.diffs.fit import Fit
from sparkfleet.patches.kinds.diffs.hunks import apply_hunks
from sparkfleet.patches.kinds.diffs.lines import CONTEXT, Hunk, read_hunks
from sparkfleet.patches.kinds.diffs.scope import Scope
from sparkfleet.patches.kinds.diffs.sections import Kind, Section
from sparkfleet.patches.kinds.diffs.sites import State
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import ChangeSet, Edit, File, with_execute_bit
from sparkfleet.patches.tree.views import Tree


def reconstruct(tree: Tree, scope: Scope) -> ChangeSet:
    left_out = set(scope.left_out)
    changes: ChangeSet = {}
    for history in scope.histories:
        fit = Fit(tree, history, left_out)
        if fit.can_apply:
            for path, file in fit.changes().items():
                changes[path] = Edit(fit.files[path], file)
        elif not fit.is_applied:
            changes |= Reconstruction(history, fit.files, left_out).changes()
    return changes


class Reconstruction:
    """Forces one history onto the tree's files. Raises Conflict if the diff does not say enough for that."""

    def __init__(self, history: list[Commit], files: Mapping[str, File | None], left_out: set[str]) -> None:
        self.findings: list[Finding] = []
        self._paths = [path for path in files if path not in left_out]
        self._left_out = left_out
        # A draft keeps its first path in `_before`, and follows the diff's renames in `_after`.
        self._before = {path: Draft.of(file) for path, file in files.items() if file}
        self._after = dict(self._before)
        for commit in history:
            self._take_commit(commit)

    def changes(self) -> ChangeSet:
        changes = {}
        for path in self._paths:
            before = self._before[path].before() if path in self._before else None
            after = self._after[path].after() if path in self._after else None
            if before != after:
                changes[path] = Edit(before, after)
        return changes

    def _take_commit(self, commit: Commit) -> None:
        # All sources are found before any changes, since one commit may swap files, or edit and copy one.
        sources = [self._source(section) for section in commit]
        for section in commit:
            if section.kind in (Kind.DELETE, Kind.RENAME):
                self._after.pop(section.old.path, None)
        for section, draft in zip(commit, sources, strict=True):
            if draft is None:
                continue
            findings = self._change(section, draft)
            self.findings += findings
            if section.kind is not Kind.DELETE:
                self._put(section.new.path, draft)
            if section.kind is Kind.COPY and any(found.state is State.MISFIT for found in findings):
                # As a new file, the copy would merge cleanly and lose what upstream did to its source.
                self._before[section.new.path] = draft

    def _source(self, section: Section) -> Draft | None:
        """The draft that the section changes, or None if nothing is left to do."""
        old, new = section.paths
        if section.obstacle:
            raise Conflict(f"{new}: {section.obstacle}")
        if section.kind is Kind.CREATE:
            return Draft.of(File(b""))
        if old in self._after:
            return self._after[old].copy() if section.kind is Kind.COPY else self._after[old]
        if section.kind is Kind.DELETE:
            return None
        if new in self._after:
            # Upstream has made the same move.
            return self._after[new]
        if section.may_create:
            return Draft.of(File(b""))
        if old in self._left_out or section.is_binary or not section.hunks:
            raise Conflict(f"{old} is not in this tree, and the diff does not hold its text")
        draft = Draft.of(File(b""))
        if section.kind is not Kind.COPY:
            self._before.setdefault(old, draft)
        return draft

    def _change(self, section: Section, draft: Draft) -> list[Finding]:
        if section.new.mode is not None:
            draft.mode = with_execute_bit(draft.mode, section.new.mode)
        if section.is_binary:
            content = None if section.kind is Kind.CREATE else draft.after().content
            draft.overwrite(apply_hunks(section, content, reverse=False).content)
            return []
        hunks = read_hunks(section.hunks.replace(b"\r\n", b"\n"))
        if section.kind is Kind.DELETE and not hunks and draft.after().content:
            # The diff deletes an empty file.
            draft.lines = []
        return draft.take(section.old.path, hunks, whole=section.kind is Kind.DELETE)

    def _put(self, path: str, draft: Draft) -> None:
        in_the_way = self._after.get(path)
        if in_the_way is not None and in_the_way is not draft:
            # The diff did not expect a file here, so both sides have added one.
            self._before.pop(path, None)
            added = Hunk(1, 1, tuple((CONTEXT, line.text) for line in draft.current()))
            is_same = draft.after().content == in_the_way.after().content
            state = State.MERGED if is_same else State.IN_THE_WAY
            self.findings.append(Finding(path, added, state, in_the_way.current()))
        self._after[path] = draft
