"""An operator's unified diff. It gives the tree that `git am` or GNU patch would, or a conflict."""

import hashlib
from dataclasses import dataclass, replace
from typing import TypeVar

from sparkfleet.patches.kinds.diffs.acceptance import Acceptance
from sparkfleet.patches.kinds.diffs.commits import paths_of
from sparkfleet.patches.kinds.diffs.depth import commits_for
from sparkfleet.patches.kinds.diffs.judging import judge
from sparkfleet.patches.kinds.diffs.reconstruction import reconstruct
from sparkfleet.patches.kinds.diffs.scope import Scope, scope_of
from sparkfleet.patches.kinds.diffs.showing import printable
from sparkfleet.patches.kinds.diffs.text import check_ending, clean, read_pieces
from sparkfleet.patches.kinds.options import NO_OPTIONS, Options
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import ChangeSet
from sparkfleet.patches.tree.views import Subtree, Tree, check_path
from sparkfleet.patches.verdicts import Proposal, Target
from sparkfleet_runtime.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Diff:
    name: str
    origin: str
    text: bytes
    subdir: str = ""
    reverse: bool = False
    accept: tuple[str, ...] = ()

    @classmethod
    def from_saved(cls, name: str, origin: str, saved: bytes, options: Options = NO_OPTIONS) -> "Diff":
        """Parses the text at once, so that a broken diff is refused before any source is fetched."""
        diff = cls(name, origin, clean(name, saved), options.subdir, options.reverse, options.accept)
        check_ending(name, saved, read_pieces(name, diff.text))
        return diff

    @property
    def version(self) -> str:
        """Like the digest, but the same whichever placements are accepted."""
        # Journals hold this hash of plain diffs, so it must stay. No subfolder starts with a slash.
        return hashlib.sha256(self._direction + self.subdir.encode() + b"\0" + self.text).hexdigest()

    @property
    def digest(self) -> str:
        """Covers all that the verdict depends on, since cached plans are found by it."""
        if not self.accept:
            return self.version
        return hashlib.sha256(" ".join([self.version, *sorted(set(self.accept))]).encode()).hexdigest()

    @property
    def _direction(self) -> bytes:
        return b"/reverse/" if self.reverse else b""

    def plan(self, target: Target) -> Proposal:
        return self.against(target.tree)

    def against(self, tree: Tree, undo: bool = False) -> Proposal:
        """Plans the diff for a tree. With `undo`, an `applied` verdict brings the files as they were."""
        root = self._root_in(tree)
        acceptance = Acceptance(self._direction + self.text, self.accept)
        remark = ""
        try:
            scope = self._scope_in(root)
            # Whatever the verdict is, the operator should hear what it does not cover.
            if scope.left_out:
                remark = f"; left out, as no installed package uses them: {', '.join(scope.left_out)}"
            proposal = judge(root, scope, acceptance, undo)
        except Conflict as conflict:
            raise Conflict(printable(f"{conflict}{remark}"), conflict.detail) from None
        reason = printable(proposal.reason + remark)
        return replace(proposal, reason=reason, files=self._from_top(proposal.files))

    def reconstruct(self, tree: Tree) -> ChangeSet:
        """The base and one side of a three-way merge, for a diff that conflicts with the tree.

        Each `before` is the tree's file, with the text that a misfit hunk expects in place of the text that
        is most like it. Each `after` is that with the hunks applied. A hunk that the tree already has
        changes neither. Raises Conflict if the diff does not say enough, as for a binary file.
        """
        root = self._root_in(tree)
        return self._from_top(reconstruct(root, self._scope_in(root)))

    def _root_in(self, tree: Tree) -> Tree:
        if not self.subdir:
            return tree
        if not tree.has_folder(self.subdir):
            raise InputError(f"{tree.location} has no folder {self.subdir}, which {self.name} is to run in.")
        return Subtree(tree, self.subdir)

    def _scope_in(self, root: Tree) -> Scope:
        commits = commits_for(root, read_pieces(self.name, self.text), self.reverse)
        for path in paths_of(commits):
            check_path(path)
        return scope_of(root, commits, self.name)

    def _from_top(self, by_path: dict[str, T]) -> dict[str, T]:
        """Keyed by the paths from the tree's top, not from the subfolder."""
        prefix = f"{self.subdir}/" if self.subdir else ""
        return {prefix + path: value for path, value in by_path.items()}
