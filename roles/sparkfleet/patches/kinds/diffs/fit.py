"""Whether a file's history lies ahead of a tree, is already in it, or neither."""

from dataclasses import replace
from functools import cached_property

from sparkfleet.patches.kinds.diffs.commits import Commit, paths_of
from sparkfleet.patches.kinds.diffs.replay import UNKNOWN, Replay, backwards, forwards
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File, with_execute_bit
from sparkfleet.patches.tree.views import Tree


class Fit:
    """Tries one history on a tree: forwards to see if it applies, and backwards to see if it is there.

    Repeated code can fit both ways. The way that is nearer to what the diff states is then the true one.
    With `loose`, hunks may also land where the operator would have to accept them.
    """

    def __init__(self, tree: Tree, history: list[Commit], left_out: set[str], loose: bool = False) -> None:
        self.history = history
        self._loose = loose
        self._left_out = left_out
        self.files = {path: tree.read(path) for path in paths_of(history)}  # None stands for a missing one.

    @cached_property
    def forward(self) -> Replay:
        return forwards(self.history, self.files, self._loose)

    @cached_property
    def backward(self) -> Replay:
        return backwards(self.history, self.files, self._left_out, self._loose)

    @property
    def can_apply(self) -> bool:
        if self.forward.error:
            return False
        # These cases need no replay backwards, which costs more runs of git.
        if self.forward.is_exact or not self.changes():
            return True
        if self.backward.error:
            return True
        return self.forward.distance <= self.backward.distance

    @property
    def is_applied(self) -> bool:
        if self.forward.error:
            return not self.backward.error
        if not self.changes():
            return True
        if self.backward.error:
            return False
        return self.backward.distance <= self.forward.distance

    def present_paths(self) -> list[str]:
        return [path for path, file in self.files.items() if file]

    def changes(self) -> dict[str, File | None]:
        """Returns the files that applying the history would write, with None for those it would delete."""
        return self._differences(self.forward)

    def originals(self) -> dict[str, File | None]:
        """Returns the files that undoing the history would write, with None for those it would delete."""
        originals = self._differences(self.backward)
        for path, file in originals.items():
            if file is UNKNOWN:
                raise Conflict(f"the diff does not hold what {path} was before. Reinstall the package")
        return originals

    def _differences(self, replay: Replay) -> dict[str, File | None]:
        differences = {}
        for path, result in replay.files.items():
            if path in self._left_out:
                continue
            current = self.files[path]
            if result and current and result is not UNKNOWN:
                # A diff knows only the execute bit, so the file keeps its other permissions.
                mode = with_execute_bit(current.mode, result.mode)
                result = replace(result, mode=mode)
            if result != current:
                differences[path] = result
        return differences
