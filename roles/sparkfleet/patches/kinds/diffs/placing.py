"""Places hunks by GNU patch's rules, where git's do not take them. A Mac has no GNU patch to call.

With a fuzz of 1 or 2, so many lines at each end of a hunk's context need not match.
"""

from dataclasses import dataclass

from sparkfleet.patches.kinds.diffs.lines import ADDED, CONTEXT, Hunk, Text, join_lines, split_lines

_MOST_FUZZ = 2
MAY_BE_CUT_OFF = "the diff ends early, and may have lost a change"


@dataclass(frozen=True)
class Landing:
    """Where a hunk goes."""

    hunk: Hunk
    start: int  # The index of the file's line that stands for the hunk's first.
    there: list[bytes]  # The file's lines that stand for the hunk's old text.
    fuzz: int
    doubt: str  # Why the operator must accept the place. It is empty for a sure one.

    @property
    def offset(self) -> int:
        return self.start - self.hunk.index


class Misfit(Exception):
    def __init__(self, hunk: Hunk) -> None:
        remark = f" ({MAY_BE_CUT_OFF})" if hunk.lost else ""
        super().__init__(f"the hunk at line {hunk.old_start} does not fit{remark}")


def place(hunks: list[Hunk], content: bytes, undoing: bool) -> tuple[bytes, list[Landing]]:
    """Returns the patched content, and each hunk's landing. Raises Misfit."""
    text = Text(split_lines(content))
    result: list[bytes] = []
    landings = []
    done = 0  # So many of the file's lines have been dealt with.
    offset = 0
    for hunk in hunks:
        start, fuzz = _locate(text, hunk, hunk.index + offset, done)
        there = text.lines[start : start + len(hunk.old) + hunk.lost]
        landing = Landing(hunk, start, there, fuzz, _doubt(text, hunk, start, fuzz, undoing))
        landings.append(landing)
        offset = landing.offset

        # The context stays as the file has it, and the next hunk's context may overlap it.
        index = start
        for mark, line in hunk.lines:
            if mark == CONTEXT:
                index += 1
                continue
            result += text.lines[done:index]
            if mark == ADDED:
                result.append(line)
            else:
                index += 1
            done = index
    return join_lines(result + text.lines[done:]), landings


def _locate(text: Text, hunk: Hunk, guess: int, done: int) -> tuple[int, int]:
    """Returns the start and the fuzz. A place with less fuzz wins, however far away it is."""
    # A hunk may overlap the lines that the last one changed, but it does not move back into them.
    earliest = max(min(guess, done), done - hunk.leading)
    for fuzz in range(min(_MOST_FUZZ, _width(hunk)) + 1):
        start = _nearest(_starts(text, hunk, fuzz), guess, earliest)
        if start is not None:
            # A hunk that adds lines may fit again in front of its own result.
            if len(hunk.new) > len(hunk.old) > 0 and start in _starts(text, hunk.reversed(), fuzz):
                break
            return start, fuzz
        if _starts(text, hunk.reversed(), fuzz):
            # The file has the result, so more fuzz could only apply the hunk a second time.
            break
    raise Misfit(hunk)


def _nearest(starts: list[int], guess: int, earliest: int) -> int | None:
    """Of two that are equally near, the later one wins."""
    allowed = [start for start in starts if start >= earliest]
    return min(allowed, key=lambda start: (abs(start - guess), -start), default=None)


def _width(hunk: Hunk) -> int:
    """The number of lines of context that the diff was made with."""
    return max(hunk.leading, hunk.trailing + hunk.lost)


def _starts(text: Text, hunk: Hunk, fuzz: int) -> list[int]:
    # A side with less context than the other is taken to have used up that much of the fuzz.
    head = fuzz - (_width(hunk) - hunk.leading)
    tail = fuzz - (_width(hunk) - hunk.trailing - hunk.lost)
    skipped = max(head, 0)
    wanted = hunk.old[skipped : len(hunk.old) - max(tail - hunk.lost, 0)]
    starts = [start - skipped for start in text.starts(wanted) if start >= skipped]

    # Until the fuzz makes up for it, the short side must lie at the file's edge.
    if head < 0 and hunk.index == 0:
        starts = [start for start in starts if start == 0]
    if tail < 0:
        starts = [start for start in starts if start + len(hunk.old) + hunk.lost == len(text.lines)]
    return starts


def _doubt(text: Text, hunk: Hunk, start: int, fuzz: int, undoing: bool) -> str:
    doubts = []
    if fuzz:
        doubts.append(f"it needs fuzz {fuzz}")
    if not _width(hunk) and not _is_sure_without_context(text, hunk, start):
        doubts.append("it has no context")
    if hunk.lost and (fuzz or not _lost_only_context(text, hunk, start, undoing)):
        doubts.append(MAY_BE_CUT_OFF)
    return "; ".join(doubts)


def _is_sure_without_context(text: Text, hunk: Hunk, start: int) -> bool:
    """Such a hunk must be at its own line, and leave something by which to tell that it was applied."""
    if start != hunk.index:
        return False
    if not hunk.old:
        return start == len(text.lines)
    return bool(hunk.new)


def _lost_only_context(text: Text, hunk: Hunk, start: int, undoing: bool) -> bool:
    end = start + len(hunk.old)
    if text.has([b"\n"] * hunk.lost, end):
        return True
    # The lines before a removal are there whether or not it was made.
    if undoing and len(hunk.old) == hunk.leading:
        return False
    # A lost change would have had its own context after it, which only the file's end can cut short.
    return end + hunk.lost < len(text.lines)
