"""Finds where in a tree a diff's paths start: patch's -p and -d.

The paths as they are written come first. Only if they name no file are other readings tried, and of those
just one may fit.
"""

from collections.abc import Iterator
from dataclasses import replace

from sparkfleet.patches.kinds.diffs.commits import Commit, Piece, histories, new_paths, paths_of
from sparkfleet.patches.kinds.diffs.fit import Fit
from sparkfleet.patches.kinds.diffs.reversing import reversed_commits
from sparkfleet.patches.kinds.diffs.sections import Section
from sparkfleet.patches.kinds.diffs.shipped import as_shipped
from sparkfleet.patches.kinds.diffs.stripping import (
    Reading,
    file_at,
    has_folder,
    has_package,
    parts_of,
    read_section,
    strip,
)
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.repository import Part, is_checkout, is_package, part_of, top_folder
from sparkfleet.patches.tree.views import Tree, is_source_path
from sparkfleet_runtime.wording import some

_DEEPEST = 16
_DEEPEST_PACKAGE = 8
_VENDORED = ("_vendor", "vendor", "third_party", "3rdparty")


def commits_for(tree: Tree, pieces: list[Piece], reverse: bool) -> list[Commit]:
    """Returns the commits, with the paths that their files have in this tree."""
    return _Search(tree, pieces, reverse).commits()


class _Search:
    def __init__(self, tree: Tree, pieces: list[Piece], reverse: bool) -> None:
        self._tree = tree
        self._pieces = pieces
        self._reverse = reverse
        self._sections: list[Section] = []
        for piece in pieces:
            self._sections.extend(piece.sections)
        self._has_git_prefix = any(section.git_prefix for section in self._sections)
        self._is_prefixed = self._has_git_prefix or any(map(_looks_prefixed, self._sections))
        self._written_depth = 1 if self._is_prefixed else 0

    def commits(self) -> list[Commit]:
        # The best sign of the right reading is that a file which the diff changes is there.
        written = []
        for depth in self._written_depths():
            commits = self._read(Reading(depth))
            if any(is_source_path(path) and self._tree.read(path) for path in _expected_paths(commits)):
                return commits
            written.append(commits)

        readings = [*self._deeper_readings(), *self._inner_readings(written[0])]
        others = {reading: self._read(reading) for reading in readings}
        counts = {reading: self._count_files(reading, commits) for reading, commits in others.items()}
        if most := max(counts.values(), default=0):
            return self._only_fitting([others[reading] for reading in others if counts[reading] == most])

        # A diff that only adds files can still name a folder that is there.
        for commits in written:
            if self._finds_a_top_folder(commits):
                return commits
        housed = [
            commits for reading, commits in others.items() if self._houses(reading, commits, written[0])
        ]
        return self._only_fitting(housed) if housed else written[0]

    def _written_depths(self) -> list[int]:
        if self._has_git_prefix:
            return [1]
        if self._is_prefixed:
            return [1, 0]
        # `diff -ru old new` shows its prefixes by their difference.
        if all(top_folder(section.old.path) != top_folder(section.new.path) for section in self._sections):
            return [0, 1]
        return [0]

    def _read(self, reading: Reading) -> list[Commit]:
        commits = []
        for piece in self._pieces:
            sections = [self._read_section(section, reading) for section in piece.sections]
            commits.extend(replace(piece, sections=sections).commits())
        commits = as_shipped(self._tree, commits)
        return reversed_commits(commits) if self._reverse else commits

    def _read_section(self, section: Section, reading: Reading) -> Section:
        if reading.depth > self._written_depth and self._starts_in_repository(section):
            reading = Reading(self._written_depth)
        return read_section(self._tree, section, reading)

    def _starts_in_repository(self, section: Section) -> bool:
        """A folder such as tests/ is no prefix: tests/pkg/core.py must not be taken for pkg/core.py."""
        old, new = (top_folder(strip(path, self._written_depth)) for path in section.paths)
        return bool(new) and old == new and part_of(f"{new}/") is not Part.CODE

    def _deeper_readings(self) -> Iterator[Reading]:
        """For a prefix such as overlay/ or /workspace/vllm/."""
        paths = {path for section in self._sections for path in section.paths}
        longest = max(len(parts_of(path)) for path in paths)
        in_package = is_package(self._tree)
        for depth in range(max(self._written_depths()) + 1, min(longest, _DEEPEST)):
            if any(self._strips_a_package(path, depth) for path in paths):
                continue
            # Inside a package, a folder that upstream has removed must not pass for a prefix.
            if in_package and self._is_prefixed and not self._strips_own_name(depth):
                continue
            yield Reading(depth)

    def _strips_a_package(self, path: str, depth: int) -> bool:
        """A missing pkg/ops/torch/x.py is not torch/x.py. But a checkout has the name of its package."""
        parts = parts_of(path)
        if depth >= len(parts):
            return False
        stripped = set(parts[self._written_depth : depth]) - {parts[depth]}
        return not is_package(self._tree) and any(has_package(self._tree, part) for part in stripped)

    def _strips_own_name(self, depth: int) -> bool:
        name = self._tree.location.name
        return any(parts_of(section.new.path)[depth - 1 : depth] == [name] for section in self._sections)

    def _inner_readings(self, written: list[Commit]) -> Iterator[Reading]:
        """For a diff that was made inside a package's own folder."""
        paths = [path for path in paths_of(written) if is_source_path(path) and part_of(path) is Part.CODE]
        if not paths or is_package(self._tree) or any(has_folder(self._tree, top_folder(p)) for p in paths):
            return
        # `diff -u` beside the file gives its bare name, and the recipe then says which file it means.
        is_bare = not self._has_git_prefix and not any(map(top_folder, paths))
        is_bare = is_bare and bool(_expected_paths(written))
        first_names = {path.partition("/")[0] for path in paths}
        for home, names in self._packages("", _DEEPEST_PACKAGE if is_bare else 1):
            if not first_names.isdisjoint(names):
                yield Reading(self._written_depth, home)

    def _packages(self, parent: str, levels: int) -> Iterator[tuple[str, set[str]]]:
        """Each package's folder with the names in it, down to so many levels."""
        for name in sorted(self._tree.names(parent)):
            folder = f"{parent}/{name}" if parent else name
            if not name.isidentifier() or name in _VENDORED or part_of(f"{folder}/") is not Part.CODE:
                continue
            names = self._tree.names(folder)
            if parent or "__init__.py" in names:
                yield folder, names
                if levels > 1:
                    yield from self._packages(folder, levels - 1)

    def _count_files(self, reading: Reading, commits: list[Commit]) -> int:
        count = 0
        for path in _expected_paths(commits):
            # Past the first folder, a bare file name matches too easily.
            if reading.depth > 1 and "/" not in path and not self._strips_own_name(reading.depth):
                continue
            if reading.home and part_of(path.removeprefix(f"{reading.home}/")) is not Part.CODE:
                continue
            if file_at(self._tree, path):
                count += 1
        return count

    def _finds_a_top_folder(self, commits: list[Commit]) -> bool:
        return any(has_folder(self._tree, top_folder(path)) for path in paths_of(commits))

    def _houses(self, reading: Reading, commits: list[Commit], written: list[Commit]) -> bool:
        """Whether the tree has the folders of the diff's files. That is a weak sign, so more must agree."""
        if not self._is_prefixed and not reading.home:
            return self._finds_a_top_folder(commits)
        added = new_paths(written)
        if is_checkout(self._tree) or any(f"{top_folder(path)}/__init__.py" in added for path in added):
            return False
        for path in paths_of(commits):
            parent = path.rpartition("/")[0]
            if has_folder(self._tree, parent) and self._is_telling(reading, path):
                return True
        return False

    def _is_telling(self, reading: Reading, path: str) -> bool:
        if not reading.home:
            return is_package(self._tree) or has_package(self._tree, top_folder(path))
        # Among many packages, some one has a folder called utils/ or data/.
        folders = path.removeprefix(f"{reading.home}/").count("/")
        is_alone = len(list(self._packages("", 1))) == 1
        return folders > 1 or (folders == 1 and is_alone and path.endswith(".py"))

    def _only_fitting(self, candidates: list[list[Commit]]) -> list[Commit]:
        distinct = list({tuple(paths_of(commits)): commits for commits in candidates}.values())
        if len(distinct) == 1:
            return distinct[0]
        fitting = [commits for commits in distinct if self._fits(commits)]
        if len(fitting) == 1:
            return fitting[0]
        paths = some(paths_of(commits)[0] for commits in fitting or distinct)
        raise Conflict(
            f"its paths could mean {paths}, and it fits {'each' if fitting else 'none'} of them. "
            "Name the folder that they start in: `root` in a stack, or --subdir"
        )

    def _fits(self, commits: list[Commit]) -> bool:
        """Whether each file that is there takes the diff or has it, with fuzz if need be."""
        for history in histories(commits):
            if any(file_at(self._tree, path) for path in paths_of(history)):
                fit = Fit(self._tree, history, left_out=set(), loose=True)
                if not fit.can_apply and not fit.is_applied:
                    return False
        return True


def _looks_prefixed(section: Section) -> bool:
    """Without git's header, a/ and b/ are probably prefixes, but they could be real folders."""
    return section.old.path.startswith("a/") or section.new.path.startswith("b/")


def _expected_paths(commits: list[Commit]) -> list[str]:
    added = new_paths(commits)
    return [path for path in paths_of(commits) if path not in added]
