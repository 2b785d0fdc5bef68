"""Sections, grouped into commits and into the histories of files."""

from dataclasses import dataclass, replace

from sparkfleet.patches.kinds.diffs.sections import Kind, Section

# Every section of one commit starts from the tree as it was before that commit.
Commit = list[Section]


@dataclass(frozen=True)
class Piece:
    """A mail, which is one commit, or other text, which may be several diffs that were joined."""

    sections: list[Section]
    is_mail: bool

    def commits(self) -> list[Commit]:
        targets = {section.new.path for section in self.sections}
        if self.is_mail and len(targets) == len(self.sections):
            return [_with_copies(self.sections)]
        return [_with_copies(commit) for commit in _parted(self.sections)]


def _parted(sections: list[Section]) -> list[Commit]:
    """Joined diffs show no border. The next one starts where a section needs an earlier one's result."""
    commits: list[Commit] = [[]]
    last_change: dict[str, Section] = {}
    for section in sections:
        earlier = last_change.get(section.old.path)
        if earlier and _builds_on(section, earlier):
            commits.append([])
            last_change = {}
        commits[-1].append(section)
        last_change[section.new.path] = section
        if section.kind is Kind.RENAME:
            last_change[section.old.path] = section
    return commits


def _builds_on(section: Section, earlier: Section) -> bool:
    if section.kind is Kind.COPY:
        # One commit may edit a file and copy its old content.
        return earlier.kind is not Kind.EDIT
    # With -B, one commit may rename a file and write another in its place.
    if section.kind is Kind.RENAME and earlier.rewrite:
        return False
    return not (section.rewrite and earlier.kind is Kind.RENAME and earlier.old.path == section.old.path)


def _with_copies(commit: Commit) -> Commit:
    """A file that is renamed and also rewritten stays, so its rename is a copy."""
    rewritten = {section.old.path for section in commit if section.kind is Kind.EDIT and section.rewrite}
    result = []
    for section in commit:
        stays = section.kind is Kind.RENAME and section.old.path in rewritten
        result.append(replace(section, kind=Kind.COPY) if stays else section)
    return result


def paths_of(commits: list[Commit]) -> list[str]:
    """Each path once, in the diff's order."""
    paths: list[str] = []
    for commit in commits:
        for section in commit:
            paths.extend(section.paths)
    return list(dict.fromkeys(paths))


def new_paths(commits: list[Commit]) -> set[str]:
    """The paths that the diff brings in, and so does not expect in a tree."""
    seen: set[str] = set()
    new: set[str] = set()
    for commit in commits:
        for section in commit:
            if not section.may_create:
                seen.add(section.old.path)
            if section.new.path not in seen:
                new.add(section.new.path)
            seen.add(section.new.path)
    return new


def histories(commits: list[Commit]) -> list[list[Commit]]:
    """The commits, parted by file. Paths that a rename or a copy joins share one history."""
    joined = {path: [path] for path in paths_of(commits)}
    for commit in commits:
        for section in commit:
            group, other = joined[section.old.path], joined[section.new.path]
            if group is not other:
                group.extend(other)
                joined.update(dict.fromkeys(other, group))

    parted: dict[str, dict[int, Commit]] = {}
    for number, commit in enumerate(commits):
        for section in commit:
            history = parted.setdefault(joined[section.old.path][0], {})
            history.setdefault(number, []).append(section)
    return [list(history.values()) for history in parted.values()]
