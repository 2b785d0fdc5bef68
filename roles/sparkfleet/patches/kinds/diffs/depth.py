"""Finds how many leading folders of a diff's paths are not the tree's: patch's -p."""

from dataclasses import replace

from sparkfleet.patches.kinds.diffs.commits import Commit, Piece, new_paths, paths_of
from sparkfleet.patches.kinds.diffs.reversing import reversed_commits
from sparkfleet.patches.kinds.diffs.sections import Kind, Section
from sparkfleet.patches.kinds.diffs.shipped import as_shipped
from sparkfleet.patches.tree.repository import Part, part_of, top_folder
from sparkfleet.patches.tree.views import Tree, is_source_path

_DEEPEST = 10


def commits_for(tree: Tree, pieces: list[Piece], reverse: bool) -> list[Commit]:
    """Returns the commits, with the paths that their files have in this tree."""
    # The best sign of the right depth is that a file which the diff changes is there.
    candidates = []
    for depth in _likely_depths(pieces):
        commits = as_shipped(tree, _at_depth(pieces, depth))
        if reverse:
            commits = reversed_commits(commits)
        if _finds_a_file(tree, commits, depth):
            return commits
        candidates.append(commits)

    # A diff that only adds files can still name a folder that is there.
    for commits in candidates:
        if _finds_a_folder(tree, commits):
            return commits
    return candidates[0]


def _likely_depths(pieces: list[Piece]) -> list[int]:
    """Lists the depths that are worth trying, the likeliest first."""
    sections: list[Section] = []
    for piece in pieces:
        sections.extend(piece.sections)

    if any(section.git_prefix for section in sections):
        return [1]
    if any(_looks_prefixed(section) for section in sections):
        return [1, 0]
    if any(_starts_in_repository(section) for section in sections):
        return [0]
    return list(range(_DEEPEST))


def _looks_prefixed(section: Section) -> bool:
    """Without git's header, a/ and b/ are probably prefixes, but they could be real folders."""
    return section.old.path.startswith("a/") or section.new.path.startswith("b/")


def _starts_in_repository(section: Section) -> bool:
    """A folder such as tests/ is no prefix: tests/pkg/core.py must not be taken for pkg/core.py."""
    folder = top_folder(section.new.path)
    if not folder or folder != top_folder(section.old.path):
        return False
    return part_of(f"{folder}/") is not Part.CODE


def _finds_a_file(tree: Tree, commits: list[Commit], depth: int) -> bool:
    created = new_paths(commits)
    for path in paths_of(commits):
        if path in created:
            continue
        # Past the first folder, a bare file name matches too easily.
        if depth > 1 and "/" not in path:
            continue
        if is_source_path(path) and tree.read(path):
            return True
    return False


def _finds_a_folder(tree: Tree, commits: list[Commit]) -> bool:
    for path in paths_of(commits):
        folder = top_folder(path)
        if folder and is_source_path(path) and tree.has_folder(folder):
            return True
    return False


def _at_depth(pieces: list[Piece], depth: int) -> list[Commit]:
    commits = []
    for piece in pieces:
        sections = [_strip_section(section, depth) for section in piece.sections]
        stripped = replace(piece, sections=sections)
        commits.extend(stripped.commits())
    return commits


def _strip_section(section: Section, depth: int) -> Section:
    section = section.moved(lambda path: _strip_path(path, depth))
    if section.kind is not Kind.EDIT:
        return section
    # The sides of `diff -u core.py core.py.new` or `diff -u core.py.orig core.py` are one file.
    old, new = section.paths
    path = old if new.startswith(old) else new
    return section.moved(lambda _: path)


def _strip_path(path: str, depth: int) -> str:
    """Drops the first `depth` folders, but never the file's name."""
    # As for patch, a leading slash counts as one folder, and a doubled slash as a single one.
    first, *rest = path.split("/")
    parts = [first, *filter(None, rest)]
    depth = min(depth, len(parts) - 1)
    kept = [part for part in parts[depth:] if part != "."]
    return "/".join(kept)
