"""An operator's unified diff. It gives the tree that `git am` would, or a conflict."""

import hashlib
from dataclasses import dataclass, replace

from sparkfleet.patches.kinds.diffs.commits import paths_of
from sparkfleet.patches.kinds.diffs.depth import commits_for
from sparkfleet.patches.kinds.diffs.judging import judge
from sparkfleet.patches.kinds.diffs.scope import scope_of
from sparkfleet.patches.kinds.diffs.text import clean, read_pieces
from sparkfleet.patches.kinds.options import NO_OPTIONS, Options
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Subtree, Tree, check_path
from sparkfleet.patches.verdicts import Proposal, Target
from sparkfleet_runtime.errors import InputError


@dataclass(frozen=True)
class Diff:
    name: str
    origin: str
    text: bytes
    subdir: str = ""

    @classmethod
    def from_saved(cls, name: str, origin: str, saved: bytes, options: Options = NO_OPTIONS) -> "Diff":
        """Parses the text at once, so that a broken diff is refused before any source is fetched."""
        diff = cls(name, origin, clean(name, saved), options.subdir)
        read_pieces(name, diff.text)
        return diff

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.subdir.encode() + b"\0" + self.text).hexdigest()

    def plan(self, target: Target) -> Proposal:
        return self.against(target.tree)

    def against(self, tree: Tree, undo: bool = False) -> Proposal:
        """Plans the diff for a tree. With `undo`, an `applied` verdict brings the files as they were."""
        if not self.subdir:
            return self._plan_in(tree, undo)
        if not tree.has_folder(self.subdir):
            raise InputError(f"{tree.location} has no folder {self.subdir}, which {self.name} is to run in.")
        proposal = self._plan_in(Subtree(tree, self.subdir), undo)
        files = {f"{self.subdir}/{path}": file for path, file in proposal.files.items()}
        return replace(proposal, files=files)

    def _plan_in(self, tree: Tree, undo: bool) -> Proposal:
        pieces = read_pieces(self.name, self.text)
        commits = commits_for(tree, pieces)
        for path in paths_of(commits):
            check_path(path)
        scope = scope_of(tree, commits, self.name)

        # Whatever the verdict is, the operator should hear what it does not cover.
        remark = ""
        if scope.left_out:
            remark = f"; left out, as no installed package uses them: {', '.join(scope.left_out)}"
        try:
            proposal = judge(tree, scope, undo)
        except Conflict as conflict:
            raise Conflict(f"{conflict}{remark}") from None
        return replace(proposal, reason=proposal.reason + remark)
