"""Whether a file's history lies ahead of a tree, is already in it, or neither."""

from dataclasses import replace
from functools import cached_property

from sparkfleet.patches.kinds.diffs.commits import Commit, paths_of
from sparkfleet.patches.kinds.diffs.replay import UNKNOWN, Replay, backwards, forwards
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File, with_execute_bit
from sparkfleet.patches.tree.views import Tree

_EXACT = (0, 0)


class Fit:
    """Repeated code can fit both ways. The way that is nearer to what the diff states is the true one."""

    def __init__(self, tree: Tree, history: list[Commit], left_out: set[str]) -> None:
        self._history = history
        self._left_out = left_out
        self.files = {path: tree.read(path) for path in paths_of(history)}

    @cached_property
    def forward(self) -> Replay:
        return forwards(self._history, self.files)

    @cached_property
    def backward(self) -> Replay:
        return backwards(self._history, self.files, self._left_out)

    @property
    def can_apply(self) -> bool:
        if self.forward.error:
            return False
        if self.forward.distance == _EXACT or not self.changes() or self.backward.error:
            return True
        return self.forward.distance <= self.backward.distance

    @property
    def is_there(self) -> bool:
        if not self.forward.error and not self.changes():
            return True
        if self.backward.error:
            return False
        return bool(self.forward.error) or self.backward.distance <= self.forward.distance

    def changes(self) -> dict[str, File | None]:
        return self._differences(self.forward)

    def originals(self) -> dict[str, File | None]:
        originals = self._differences(self.backward)
        for path, file in originals.items():
            if file is UNKNOWN:
                raise Conflict(f"the diff does not hold what {path} was before. Reinstall the package")
        return originals

    def _differences(self, replay: Replay) -> dict[str, File | None]:
        differences = {}
        for path, file in replay.files.items():
            now = self.files[path]
            if file and now and file is not UNKNOWN:
                file = replace(file, mode=with_execute_bit(now.mode, file.mode))
            if file != now and path not in self._left_out:
                differences[path] = file
        return differences
