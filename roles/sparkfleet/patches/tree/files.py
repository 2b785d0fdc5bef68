"""A file's state, and a change set: the states of some files before and after."""

import hashlib
from dataclasses import dataclass
from difflib import SequenceMatcher


@dataclass(frozen=True)
class File:
    content: bytes
    mode: int = 0o644

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


@dataclass(frozen=True)
class Edit:
    """One file's change. None stands for a file that is not there."""

    before: File | None
    after: File | None


# Keyed by the POSIX path from the tree's root.
ChangeSet = dict[str, Edit]


def plain_mode(mode: int) -> int:
    """What git and installers keep of a mode: whether the file is executable."""
    return 0o755 if mode & 0o100 else 0o644


def with_execute_bit(mode: int, like: int) -> int:
    """`mode`, made as executable as `like`."""
    if not (mode ^ like) & 0o100:
        return mode
    return mode | 0o100 | (mode & 0o044) >> 2 if like & 0o100 else mode & ~0o111


def unix_lines(content: bytes) -> bytes:
    return content if b"\0" in content else content.replace(b"\r\n", b"\n")


def keep_endings(before: bytes, after: bytes) -> bytes:
    """`after` with the line endings of `before`: kept lines keep theirs, new ones get the commoner."""
    if b"\0" in before or b"\0" in after or b"\n" not in before:
        return after
    after = unix_lines(after)
    crlf, total = before.count(b"\r\n"), before.count(b"\n")
    if crlf == 0:
        return after
    if crlf == total:
        return after.replace(b"\n", b"\r\n")

    old = before.split(b"\n")[:-1]
    *new, unfinished = after.split(b"\n")
    lines = [line + b"\r" * (2 * crlf > total) for line in new]
    matcher = SequenceMatcher(None, [line.removesuffix(b"\r") for line in old], new)
    for i, j, size in matcher.get_matching_blocks():
        lines[j : j + size] = old[i : i + size]
    return b"\n".join([*lines, unfinished])
