"""A file as a diff expected it and as the diff leaves it, worked out together from the tree's file."""

from dataclasses import dataclass, field, replace

from sparkfleet.patches.kinds.diffs.lines import ADDED, CONTEXT, Hunk, common_lines, join_lines, split_lines
from sparkfleet.patches.kinds.diffs.sites import Site, State, find_sites
from sparkfleet.patches.tree.files import File, keep_endings, unix_lines


@dataclass(eq=False)
class Line:
    text: bytes
    number: int | None = None  # In the tree's file, if it comes from there.
    in_before: bool = True
    in_after: bool = True


@dataclass(frozen=True)
class Finding:
    """What a hunk met in its file."""

    path: str
    hunk: Hunk
    state: State
    there: list[Line]


@dataclass
class Draft:
    """Both versions are one list of lines, so a later commit can correct what an earlier one started from."""

    original: File
    mode: int
    lines: list[Line] = field(default_factory=list)

    @classmethod
    def of(cls, file: File) -> "Draft":
        texts = split_lines(unix_lines(file.content))
        return cls(file, file.mode, [Line(text, number) for number, text in enumerate(texts, 1)])

    def copy(self) -> "Draft":
        return replace(self, lines=[replace(line) for line in self.lines])

    def before(self) -> File:
        return self._file([line for line in self.lines if line.in_before], self.original.mode)

    def after(self) -> File:
        return self._file(self.current(), self.mode)

    def overwrite(self, content: bytes) -> None:
        for line in self.lines:
            line.in_after = False
        self.lines += [Line(text, in_before=False) for text in split_lines(content)]

    def take(self, path: str, hunks: list[Hunk], whole: bool = False) -> list[Finding]:
        """Applies the hunks, by force where they do not fit. With `whole`, they hold all of the file."""
        current = self.current()
        texts = [line.text for line in current]
        if whole and hunks:
            state = State.FITS if texts == hunks[0].old else State.MISFIT
            sites = [Site(hunks[0], state, range(len(texts)))]
        else:
            sites = find_sites(texts, hunks)

        findings = []
        inserted: dict[Line | None, list[Line]] = {}  # By the line that they go in front of.
        for site in sites:
            there = current[site.place.start : site.place.stop]
            findings.append(Finding(path, site.hunk, site.state, there))
        for site in sorted(sites, key=lambda site: (site.place.start, site.place.stop)):
            _weave(site, current, inserted)

        woven = []
        for line in self.lines:
            woven += inserted.get(line, [])
            woven.append(line)
        self.lines = woven + inserted.get(None, [])
        return findings

    def current(self) -> list[Line]:
        return [line for line in self.lines if line.in_after]

    def _file(self, lines: list[Line], mode: int) -> File:
        content = join_lines([line.text for line in lines])
        if content == unix_lines(self.original.content):
            return File(self.original.content, mode)
        return File(keep_endings(self.original.content, content), mode)


def _weave(site: Site, current: list[Line], inserted: dict[Line | None, list[Line]]) -> None:
    """Marks the lines that the hunk removes, and notes those that it brings."""
    if site.state is State.MERGED:
        return
    there = current[site.place.start : site.place.stop]
    following = current[site.place.stop] if site.place.stop < len(current) else None
    matches = _matches(site.hunk.old, there)
    for line in set(there).difference(matches.values()):
        # The version that the diff was made for did not have this line.
        line.in_before = False
        line.in_after = False

    pending: list[Line] = []
    index = 0
    for mark, text in site.hunk.lines:
        if mark == ADDED:
            pending.append(Line(text, in_before=False))
            continue
        if match := matches.get(index):
            match.in_after = mark == CONTEXT
            inserted.setdefault(match, []).extend(pending)
            pending = []
        else:
            pending.append(Line(text, in_after=mark == CONTEXT))
        index += 1
    inserted.setdefault(following, []).extend(pending)


def _matches(expected: list[bytes], there: list[Line]) -> dict[int, Line]:
    """The lines that are as expected, by their index in `expected`."""
    texts = [line.text for line in there]
    if texts == expected:
        return dict(enumerate(there))
    return {index: there[other] for index, other in common_lines(expected, texts).items()}
