"""Finds each hunk's place in a file that does not take the whole section, and says what is there."""

from dataclasses import dataclass
from enum import Enum, auto

from sparkfleet.patches.kinds.diffs.lines import Hunk, Text
from sparkfleet.patches.kinds.diffs.resemblance import most_alike


class State(Enum):
    FITS = auto()
    MERGED = auto()  # The file has the hunk's result.
    MISFIT = auto()
    IN_THE_WAY = auto()  # The diff adds the file, and the tree has another of that name.


@dataclass(frozen=True)
class Site:
    hunk: Hunk
    state: State
    place: range  # The indexes of the file's lines. No two sites share one.


def find_sites(lines: list[bytes], hunks: list[Hunk]) -> list[Site]:
    """One for each hunk, in their order. Exact matches go first, so that no guess takes their lines."""
    text = Text(lines)
    sites: dict[int, Site] = {}
    for find in (_exact_site, _nearest_site):
        offset = 0
        for number, hunk in enumerate(hunks):
            if number not in sites:
                rooms = _rooms(len(lines), [site.place for site in sites.values()])
                if site := find(text, hunk, hunk.index + offset, rooms):
                    sites[number] = site
            if number in sites:
                offset = sites[number].place.stop - hunk.index - len(hunk.old)
    return [sites[number] for number in range(len(hunks))]


def _rooms(length: int, taken: list[range]) -> list[range]:
    """The stretches of the file that no site has yet."""
    rooms = []
    start = 0
    for place in sorted(taken, key=lambda place: (place.start, place.stop)):
        rooms.append(range(start, place.start))
        start = place.stop
    rooms.append(range(start, length))
    return rooms


def _exact_site(text: Text, hunk: Hunk, guess: int, rooms: list[range]) -> Site | None:
    sites = []
    for state, wanted in ((State.FITS, hunk.old), (State.MERGED, hunk.new)):
        # An empty side would match anywhere.
        if text.lines and not wanted:
            continue
        for start in text.starts(wanted):
            place = range(start, start + len(wanted))
            is_free = any(room.start <= place.start and place.stop <= room.stop for room in rooms)
            if is_free and place == _to_the_edges(hunk, place, range(len(text.lines))):
                sites.append(Site(hunk, state, place))
    # Where both sides match at one place, the longer one says more.
    return min(sites, key=lambda site: (abs(site.place.start - guess), -len(site.place)), default=None)


def _nearest_site(text: Text, hunk: Hunk, guess: int, rooms: list[range]) -> Site:
    place = most_alike(text, hunk, guess, rooms)
    if place or not hunk.old:
        room = next(room for room in rooms if room.start <= place.start and place.stop <= room.stop)
        place = _to_the_edges(hunk, place, room)
    return Site(hunk, State.MISFIT, place)


def _to_the_edges(hunk: Hunk, place: range, room: range) -> range:
    """A hunk that lacks context on one side says that the file starts or ends there."""
    after = hunk.trailing + hunk.lost
    at_start = hunk.index == 0 and not hunk.leading
    at_end = not after and (hunk.leading > 0 or hunk.old_start == 0)
    return range(room.start if at_start else place.start, room.stop if at_end else place.stop)
