"""Finds how many leading folders of a diff's paths are not the tree's: patch's -p."""

from collections.abc import Iterator
from dataclasses import replace

from sparkfleet.patches.kinds.diffs.commits import Commit, Piece, new_paths, paths_of
from sparkfleet.patches.kinds.diffs.sections import Kind, Section
from sparkfleet.patches.kinds.diffs.shipped import as_shipped
from sparkfleet.patches.tree.repository import Part, part_of, top_folder
from sparkfleet.patches.tree.views import Tree, is_source_path

_DEEPEST = 10


def commits_for(tree: Tree, pieces: list[Piece]) -> list[Commit]:
    """The commits, with the paths that their files have in this tree."""
    readings = []
    for depth in _depths(pieces):
        commits = as_shipped(tree, _at_depth(pieces, depth))
        if _finds_a_file(tree, commits, depth):
            return commits
        readings.append(commits)
    for commits in readings:
        folders = {top_folder(path) for path in paths_of(commits) if is_source_path(path)}
        if any(folder and tree.has_folder(folder) for folder in folders):
            return commits
    return readings[0]


def _depths(pieces: list[Piece]) -> Iterator[int]:
    """The likeliest first."""
    sections = [section for piece in pieces for section in piece.sections]
    if any(section.git_prefix for section in sections):
        yield 1
    elif any(section.new.path.startswith("b/") or section.old.path.startswith("a/") for section in sections):
        yield from (1, 0)
    elif any(_starts_in_repository(section) for section in sections):
        yield 0
    else:
        yield from range(_DEEPEST)


def _starts_in_repository(section: Section) -> bool:
    """tests/pkg/core.py is not pkg/core.py with a prefix."""
    folder = top_folder(section.new.path)
    is_known = bool(folder) and part_of(f"{folder}/") is not Part.CODE
    return is_known and folder == top_folder(section.old.path)


def _finds_a_file(tree: Tree, commits: list[Commit], depth: int) -> bool:
    created = new_paths(commits)
    for path in paths_of(commits):
        # Past the first folder, a bare file name matches too easily.
        is_telling = path not in created and (depth < 2 or "/" in path)
        if is_telling and is_source_path(path) and tree.read(path):
            return True
    return False


def _at_depth(pieces: list[Piece], depth: int) -> list[Commit]:
    commits = []
    for piece in pieces:
        sections = [_stripped(section, depth) for section in piece.sections]
        commits += replace(piece, sections=sections).commits()
    return commits


def _stripped(section: Section, depth: int) -> Section:
    section = section.moved(lambda path: _strip(path, depth))
    if section.kind is not Kind.EDIT:
        return section
    # The sides of `diff -u core.py core.py.new` or `diff -u core.py.orig core.py` are one file.
    old, new = section.paths
    path = old if new.startswith(old) else new
    return section.moved(lambda _: path)


def _strip(path: str, depth: int) -> str:
    first, *rest = path.split("/")
    parts = [first, *filter(None, rest)]
    kept = parts[depth:] or parts[-1:]
    return "/".join(part for part in kept if part != ".")
