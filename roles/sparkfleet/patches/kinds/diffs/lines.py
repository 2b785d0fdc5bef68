"""A section's hunks and a file's content, line by line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import takewhile

HUNK_HEADER = re.compile(rb"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
NO_NEWLINE = b"\\ No newline at end of file"
CONTEXT, REMOVED, ADDED = b" ", b"-", b"+"
_MOST_PAIRS_OF_LINES = 5000**2
_OPPOSITE = {CONTEXT: CONTEXT, REMOVED: ADDED, ADDED: REMOVED}


@dataclass(frozen=True)
class Hunk:
    old_start: int  # As its @@ line says.
    new_start: int
    lines: tuple[tuple[bytes, bytes], ...]  # Each line's mark, and its text with the newline.
    lost: int = 0  # So many lines of context are missing at its end.

    @cached_property
    def old(self) -> list[bytes]:
        return [text for mark, text in self.lines if mark != ADDED]

    @cached_property
    def new(self) -> list[bytes]:
        return [text for mark, text in self.lines if mark != REMOVED]

    @cached_property
    def leading(self) -> int:
        """The number of lines of context before the first change."""
        return _context_at_start(self.lines)

    @cached_property
    def trailing(self) -> int:
        """The number of lines of context after the last change, without the lost ones."""
        return _context_at_start(self.lines[::-1])

    @property
    def index(self) -> int:
        """Where it says that its old text starts, counted from 0."""
        # A hunk without old text names the line that it follows.
        return max(self.old_start - 1, 0) if self.old else self.old_start

    def reversed(self) -> "Hunk":
        lines = tuple((_OPPOSITE[mark], text) for mark, text in self.lines)
        return replace(self, old_start=self.new_start, new_start=self.old_start, lines=lines)

    def as_text(self) -> bytes:
        old_range = b"%d,%d" % (self.old_start, len(self.old) + self.lost)
        new_range = b"%d,%d" % (self.new_start, len(self.new) + self.lost)
        parts = [b"@@ -%b +%b @@\n" % (old_range, new_range)]
        for mark, text in self.lines:
            parts.append(mark + text)
            if not text.endswith(b"\n"):
                parts.append(b"\n" + NO_NEWLINE + b"\n")
        return b"".join(parts)


def _context_at_start(lines: Sequence[tuple[bytes, bytes]]) -> int:
    return len(list(takewhile(lambda line: line[0] == CONTEXT, lines)))


def read_hunks(text: bytes) -> list[Hunk]:
    """Takes the hunks of a section that the parser has accepted."""
    parts = re.split(rb"(?m)^(?=@@ )", text)
    return [_read_hunk(part) for part in parts if part]


def _read_hunk(text: bytes) -> Hunk:
    first, *body = split_lines(text)
    header = HUNK_HEADER.match(first)
    assert header
    lines: list[tuple[bytes, bytes]] = []
    for line in body:
        if line == b"\n":
            lines.append((CONTEXT, line))
        elif not line.startswith(b"\\"):
            lines.append((line[:1], line[1:]))
        elif lines:
            mark, unfinished = lines.pop()
            lines.append((mark, unfinished.removesuffix(b"\n")))
    hunk = Hunk(int(header[1]), int(header[3]), tuple(lines))
    return replace(hunk, lost=int(header[2] or 1) - len(hunk.old))


def split_lines(content: bytes) -> list[bytes]:
    """Unlike for `splitlines`, a lone carriage return ends no line."""
    return re.findall(rb"[^\n]*\n|[^\n]+", content)


def join_lines(lines: Sequence[bytes]) -> bytes:
    """Only the last line may stay without a newline."""
    finished = [line.removesuffix(b"\n") + b"\n" for line in lines[:-1]]
    return b"".join([*finished, *lines[-1:]])


def common_lines(one: list[bytes], other: list[bytes]) -> dict[int, int]:
    """For each line of `one` that `other` has in the same order, its index there."""
    if len(one) * len(other) > _MOST_PAIRS_OF_LINES:
        # A full comparison could take minutes, so only lines at the same index count.
        pairs = enumerate(zip(one, other, strict=False))
        return {index: index for index, (line, other_line) in pairs if line == other_line}
    common = {}
    for start, other_start, size in SequenceMatcher(None, one, other).get_matching_blocks():
        for step in range(size):
            common[start + step] = other_start + step
    return common


class Text:
    """A file's lines, indexed so that a hunk is found quickly."""

    def __init__(self, lines: list[bytes]) -> None:
        self.lines = lines
        self._indexes: dict[bytes, list[int]] = {}
        for index, line in enumerate(lines):
            self._indexes.setdefault(line.strip(), []).append(index)

    def similar(self, line: bytes) -> list[int]:
        """The indexes of the lines that equal `line` but for the white space around them."""
        return self._indexes.get(line.strip(), [])

    def has(self, wanted: list[bytes], start: int) -> bool:
        return start >= 0 and self.lines[start : start + len(wanted)] == wanted

    def starts(self, wanted: list[bytes]) -> list[int]:
        """Each index at which the file has these lines."""
        if not wanted:
            return list(range(len(self.lines) + 1))
        rarest = min(range(len(wanted)), key=lambda place: len(self.similar(wanted[place])))
        candidates = [index - rarest for index in self.similar(wanted[rarest])]
        return [start for start in candidates if self.has(wanted, start)]
