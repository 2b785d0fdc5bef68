"""Replays a file's history on a tree's files, in memory: forwards as `git am` does, or backwards."""

import stat
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from sparkfleet.patches.kinds.diffs.commits import Commit
from sparkfleet.patches.kinds.diffs.hunks import apply_hunks
from sparkfleet.patches.kinds.diffs.placing import Landing
from sparkfleet.patches.kinds.diffs.sections import Kind, Section, Side
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File, with_execute_bit

# A replay backwards cannot restore a file that was moved to a path which this tree does not carry.
# This stands for such a file.
UNKNOWN = File(b"", mode=-1)


@dataclass(frozen=True)
class Replay:
    """The files after a replay, with None for a missing one, or else the error that stopped it."""

    files: dict[str, File | None]
    error: str = ""
    blob_mismatches: int = 0  # So many sections met other content than their blob ids name.
    offset: int = 0  # The hunks were found so many lines, in all, from where they say that they belong.
    doubtful: tuple[tuple[str, Landing], ...] = ()  # The landings that need accepting, with their paths.

    @property
    def distance(self) -> tuple[int, int, int]:
        """How far the files were from those that the diff was made for: in fuzz, blob ids, then lines."""
        fuzz = sum(1 + landing.fuzz for _, landing in self.doubtful)
        return fuzz, self.blob_mismatches, self.offset

    @property
    def is_exact(self) -> bool:
        return not any(self.distance)


def forwards(commits: list[Commit], files: Mapping[str, File | None], loose: bool) -> Replay:
    replayer = _Replayer(files, left_out=(), reverse=False, loose=loose)
    return replayer.replay(commits)


def backwards(
    commits: list[Commit], files: Mapping[str, File | None], left_out: Collection[str], loose: bool
) -> Replay:
    """Undoes the commits. A path in `left_out` may be missing, since this tree would not carry it."""
    replayer = _Replayer(files, left_out, reverse=True, loose=loose)
    return replayer.replay(commits[::-1])


class _Replayer:
    """A section reads its source and writes its target. In reverse, its new side is the source."""

    def __init__(
        self, files: Mapping[str, File | None], left_out: Collection[str], reverse: bool, loose: bool
    ) -> None:
        self._files = dict(files)
        self._left_out = left_out
        self._reverse = reverse
        self._loose = loose
        self._doubtful: list[tuple[str, Landing]] = []
        self._blob_mismatches = 0
        self._offset = 0

    def replay(self, commits: list[Commit]) -> Replay:
        try:
            for commit in commits:
                self._apply_commit(commit)
        except Conflict as conflict:
            return Replay({}, error=str(conflict))
        return Replay(
            self._files,
            blob_mismatches=self._blob_mismatches,
            offset=self._offset,
            doubtful=tuple(self._doubtful),
        )

    def _apply_commit(self, commit: Commit) -> None:
        # All is read before anything is written, since one commit may swap two files.
        results = [self._result(section) for section in commit]

        for section in commit:
            if self._removes_source(section):
                self._files[self._source(section).path] = None

        undone_copies = []
        for section, result in zip(commit, results, strict=True):
            if result is None:
                continue
            path = self._target(section).path
            if self._undoes_copy(section):
                undone_copies.append((path, result))
            elif section.kind is not Kind.EDIT and self._files[path]:
                raise Conflict(f"{path} already exists")
            else:
                self._files[path] = result

        # The commit may also have edited an original, so copies are compared only once that is undone.
        for path, copy in undone_copies:
            self._check_original(path, copy)

    def _source(self, section: Section) -> Side:
        return section.new if self._reverse else section.old

    def _target(self, section: Section) -> Side:
        return section.old if self._reverse else section.new

    def _creates(self, section: Section) -> bool:
        if self._reverse:
            return section.kind is Kind.DELETE
        return section.kind is Kind.CREATE

    def _deletes(self, section: Section) -> bool:
        if self._reverse:
            return section.kind is Kind.CREATE
        return section.kind is Kind.DELETE

    def _undoes_copy(self, section: Section) -> bool:
        return self._reverse and section.kind is Kind.COPY

    def _removes_source(self, section: Section) -> bool:
        return self._deletes(section) or section.kind is Kind.RENAME or self._undoes_copy(section)

    def _result(self, section: Section) -> File | None:
        """Returns the file that the section makes, or None if it deletes one."""
        if section.obstacle:
            raise Conflict(f"{section.new.path}: {section.obstacle}")

        if self._creates(section):
            created = apply_hunks(section, None, self._reverse)
            file = File(created.content)
        else:
            file = self._patch_source(section)

        if self._deletes(section):
            if file.content:
                raise Conflict(f"{self._source(section).path} holds more than the diff deletes")
            return None

        stated_mode = self._target(section).mode
        if stated_mode is None or file is UNKNOWN:
            return file
        return replace(file, mode=with_execute_bit(file.mode, stated_mode))

    def _patch_source(self, section: Section) -> File:
        source = self._source(section)
        file = self._files[source.path]
        if file is UNKNOWN:
            return UNKNOWN
        if file is None:
            if source.path in self._left_out:
                return UNKNOWN
            if self._reverse or not section.may_create:
                raise Conflict(f"{source.path} is not in this tree")
            file = File(b"")

        # git applies a patch whatever the file's mode, but the result is only there with the right one.
        if self._reverse and source.mode is not None:
            should_be_executable = bool(source.mode & stat.S_IXUSR)
            is_executable = bool(file.mode & stat.S_IXUSR)
            if is_executable != should_be_executable:
                raise Conflict(f"{source.path} has another mode")

        if not source.has_content(file.content):
            self._blob_mismatches += 1
        patched = apply_hunks(section, file.content, self._reverse, self._loose)
        self._doubtful += [(source.path, landing) for landing in patched.doubtful]
        self._offset += patched.offset
        return replace(file, content=patched.content)

    def _check_original(self, path: str, copy: File) -> None:
        """A file is only the diff's copy if, without its hunks, it equals what it was copied from."""
        original = self._files[path]
        if copy is UNKNOWN or original is UNKNOWN or path in self._left_out:
            return
        if original is None or original.content != copy.content:
            raise Conflict(f"the copy of {path} differs from it")
