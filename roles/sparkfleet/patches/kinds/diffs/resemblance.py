"""Finds the lines of a file that are most like a hunk which fits nowhere.

Lines that the hunk and the file share are anchors. The best chain of anchors, in the same order in both,
marks the place. The hunk's added lines count too, since the file may have a part of the change.
"""

from bisect import bisect_right
from dataclasses import dataclass
from difflib import SequenceMatcher
from heapq import nsmallest

from sparkfleet.patches.kinds.diffs.lines import ADDED, Hunk, Text

# A line that the file has only once scores 1, so it holds a chain together across 50 foreign lines.
_COST_OF_A_FOREIGN_LINE = 0.02
_LEAST_SCORE = 0.7
# These bound the work on a file of many equal lines.
_MOST_ANCHORS_OF_A_LINE = 20
_MOST_LINKS_TRIED = 60
_MOST_BYTES_COMPARED = 1000


@dataclass(frozen=True)
class _Anchor:
    in_file: int
    in_hunk: int
    score: float


@dataclass(frozen=True)
class _Chain:
    first: _Anchor
    last: _Anchor
    score: float


def most_alike(text: Text, hunk: Hunk, guess: int, rooms: list[range]) -> range:
    """The place lies within one of `rooms`. If nothing is like the hunk, it is empty and near `guess`."""
    found = []
    for room, anchors in _by_room(_anchors(text, hunk, guess), rooms).items():
        for chain in _chains(anchors):
            if chain.score >= _LEAST_SCORE:
                found.append((chain, room))
    if not found:
        return _place_at_guess(text, hunk, guess, rooms)
    chain, room = max(found, key=lambda pair: _rank(pair[0], guess))
    start = chain.first.in_file - _count_old(hunk.lines[: chain.first.in_hunk])
    stop = chain.last.in_file + 1 + _count_old(hunk.lines[chain.last.in_hunk + 1 :])
    return range(max(start, room.start), min(stop, room.stop))


def _rank(chain: _Chain, guess: int) -> tuple[float, int]:
    start = chain.first.in_file - chain.first.in_hunk
    return round(chain.score, 6), -abs(start - guess)


def _count_old(lines: tuple[tuple[bytes, bytes], ...]) -> int:
    return sum(mark != ADDED for mark, _ in lines)


def _anchors(text: Text, hunk: Hunk, guess: int) -> list[_Anchor]:
    anchors = []
    for in_hunk, (_, line) in enumerate(hunk.lines):
        if not line.strip():
            continue
        everywhere = text.similar(line)
        for in_file in nsmallest(_MOST_ANCHORS_OF_A_LINE, everywhere, key=lambda index: abs(index - guess)):
            anchors.append(_Anchor(in_file, in_hunk, len(everywhere) ** -0.5))
    return sorted(anchors, key=lambda anchor: anchor.in_file)


def _by_room(anchors: list[_Anchor], rooms: list[range]) -> dict[range, list[_Anchor]]:
    by_room: dict[range, list[_Anchor]] = {}
    for anchor in anchors:
        room = rooms[bisect_right(rooms, anchor.in_file, key=lambda room: room.start) - 1]
        if anchor.in_file in room:
            by_room.setdefault(room, []).append(anchor)
    return by_room


def _chains(anchors: list[_Anchor]) -> list[_Chain]:
    """For each anchor, the best chain that ends in it."""
    chains: list[_Chain] = []
    for anchor in anchors:
        best = _Chain(anchor, anchor, anchor.score)
        for chain in chains[-_MOST_LINKS_TRIED:]:
            step_in_file = anchor.in_file - chain.last.in_file
            step_in_hunk = anchor.in_hunk - chain.last.in_hunk
            if step_in_file <= 0 or step_in_hunk <= 0:
                continue
            foreign = max(step_in_file - step_in_hunk, 0)
            score = chain.score + anchor.score - foreign * _COST_OF_A_FOREIGN_LINE
            if score > best.score:
                best = _Chain(chain.first, anchor, score)
        chains.append(best)
    return chains


def _place_at_guess(text: Text, hunk: Hunk, guess: int, rooms: list[range]) -> range:
    """Every line may have changed a little, so the text there is compared letter by letter."""
    room = min(rooms, key=lambda room: abs(_clamp(guess, room) - guess))
    start = _clamp(guess, room)
    stop = min(start + len(hunk.old), room.stop)
    there = b"".join(text.lines[start:stop])[:_MOST_BYTES_COMPARED]
    expected = b"".join(hunk.old)[:_MOST_BYTES_COMPARED]
    is_alike = SequenceMatcher(None, there, expected, autojunk=False).ratio() >= 0.6
    return range(start, stop if is_alike else start)


def _clamp(index: int, room: range) -> int:
    return min(max(index, room.start), room.stop)
