"""Replays a file's history on a tree's files, in memory: forwards as `git am` does, or backwards."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from sparkfleet.patches.kinds.diffs.commits import Commit
from sparkfleet.patches.kinds.diffs.hunks import apply_hunks
from sparkfleet.patches.kinds.diffs.sections import Kind, Section, Side
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File, with_execute_bit

# Going backwards, the file that comes from a path which the tree does not carry.
UNKNOWN = File(b"", mode=-1)


@dataclass(frozen=True)
class Replay:
    files: dict[str, File | None]
    error: str = ""
    strangers: int = 0  # How many sections met other content than their blob ids name.
    offset: int = 0  # In lines, from where the hunks say that they belong.

    @property
    def distance(self) -> tuple[int, int]:
        return self.strangers, self.offset


def forwards(commits: list[Commit], files: Mapping[str, File | None]) -> Replay:
    return _Run(files, (), reverse=False).replay(commits)


def backwards(commits: list[Commit], files: Mapping[str, File | None], left_out: Collection[str]) -> Replay:
    return _Run(files, left_out, reverse=True).replay(commits[::-1])


class _Run:
    def __init__(self, files: Mapping[str, File | None], left_out: Collection[str], reverse: bool) -> None:
        self._files = dict(files)
        self._left_out = left_out
        self._reverse = reverse
        self._strangers = 0
        self._offset = 0

    def replay(self, commits: list[Commit]) -> Replay:
        try:
            for commit in commits:
                self._commit(commit)
        except Conflict as conflict:
            return Replay({}, str(conflict))
        return Replay(self._files, "", self._strangers, self._offset)

    def _commit(self, commit: Commit) -> None:
        """All is read before anything is written, since one commit may swap two files."""
        results = [self._result(section) for section in commit]
        for section in commit:
            if self._removes(section):
                self._files[self._sides(section)[0].path] = None
        copies = []
        for section, result in zip(commit, results, strict=True):
            path = self._sides(section)[1].path
            if result is None:
                continue
            if self._reverse and section.kind is Kind.COPY:
                copies.append((path, result))
            elif section.kind is not Kind.EDIT and self._files[path]:
                raise Conflict(f"{path} already exists")
            else:
                self._files[path] = result
        for path, result in copies:
            self._check_original(path, result)

    def _sides(self, section: Section) -> tuple[Side, Side]:
        """The side that is read, and the side that is written."""
        return (section.new, section.old) if self._reverse else (section.old, section.new)

    def _creates(self, section: Section) -> bool:
        return section.kind is (Kind.DELETE if self._reverse else Kind.CREATE)

    def _deletes(self, section: Section) -> bool:
        return section.kind is (Kind.CREATE if self._reverse else Kind.DELETE)

    def _removes(self, section: Section) -> bool:
        undoes_copy = self._reverse and section.kind is Kind.COPY
        return self._deletes(section) or section.kind is Kind.RENAME or undoes_copy

    def _result(self, section: Section) -> File | None:
        if section.obstacle:
            raise Conflict(f"{section.new.path}: {section.obstacle}")
        source, target = self._sides(section)
        if self._creates(section):
            file = File(apply_hunks(section, None, self._reverse).content)
        else:
            file = self._patched(section, source)
        if self._deletes(section):
            if file.content:
                raise Conflict(f"{source.path} holds more than the diff deletes")
            return None
        if target.mode is None or file is UNKNOWN:
            return file
        return replace(file, mode=with_execute_bit(file.mode, target.mode))

    def _patched(self, section: Section, source: Side) -> File:
        file = self._files[source.path]
        if file is UNKNOWN or (file is None and source.path in self._left_out):
            return UNKNOWN
        if file is None and section.may_create and not self._reverse:
            file = File(b"")
        if file is None:
            raise Conflict(f"{source.path} is not in this tree")
        # git applies a patch whatever the file's mode, but the result is only there with the right one.
        if self._reverse and source.mode is not None and (source.mode ^ file.mode) & 0o100:
            raise Conflict(f"{source.path} has another mode")
        if not source.has_content(file.content):
            self._strangers += 1
        patched = apply_hunks(section, file.content, self._reverse)
        self._offset += patched.offset
        return replace(file, content=patched.content)

    def _check_original(self, path: str, copy: File) -> None:
        """A file is only the diff's copy if, without its hunks, it equals what it was copied from."""
        original = self._files[path]
        if copy is UNKNOWN or original is UNKNOWN or path in self._left_out:
            return
        if original is None or original.content != copy.content:
            raise Conflict(f"the copy of {path} differs from it")
