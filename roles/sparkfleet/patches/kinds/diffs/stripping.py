"""Reads a diff's paths in one way: without some leading folders, and perhaps inside one of the tree's."""

from dataclasses import dataclass, replace

from sparkfleet.patches.kinds.diffs.hunks import apply_hunks
from sparkfleet.patches.kinds.diffs.sections import Kind, Section
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File
from sparkfleet.patches.tree.repository import Part, is_package, part_of, top_folder
from sparkfleet.patches.tree.views import Tree, is_source_path

_INSTALL_FOLDERS = ("site-packages", "dist-packages")


@dataclass(frozen=True)
class Reading:
    depth: int  # As patch's -p.
    home: str = ""  # The folder of the tree that the paths then start in.


def read_section(tree: Tree, section: Section, reading: Reading) -> Section:
    """The section, with the paths that it has in the tree by this reading."""
    section = section.moved(lambda path: _read_path(tree, path, reading))
    if section.kind in (Kind.RENAME, Kind.COPY) or section.old.path == section.new.path:
        return section
    paths = _meant_paths(tree, section)
    if len(paths) > 1:
        obstacle = f"the diff also names {paths[1]}, and fits both. Give both of its sides one name"
        section = replace(section, obstacle=obstacle)
    return section.moved(lambda _: paths[0])


def parts_of(path: str) -> list[str]:
    """As for patch, a leading slash counts as one folder, and a doubled slash as a single one."""
    first, *rest = path.split("/")
    return [first, *filter(None, rest)]


def strip(path: str, depth: int) -> str:
    """Drops the first `depth` folders, but never the file's name."""
    parts = parts_of(path)
    depth = min(depth, len(parts) - 1)
    kept = [part for part in parts[depth:] if part != "."]
    return "/".join(kept)


def file_at(tree: Tree, path: str) -> File | None:
    """For a path that is only being tried. One that the tree refuses names no file."""
    try:
        return tree.read(path) if is_source_path(path) else None
    except Conflict:
        return None


def has_folder(tree: Tree, path: str) -> bool:
    return is_source_path(path) and tree.has_folder(path)


def has_package(tree: Tree, folder: str) -> bool:
    return file_at(tree, f"{folder}/__init__.py") is not None


def _read_path(tree: Tree, path: str, reading: Reading) -> str:
    if installed := _installed_path(tree, path):
        return installed
    path = strip(path, reading.depth)
    if reading.home:
        return f"{reading.home}/{path}"
    # `diff -ru vllm.orig vllm` names a deleted file only by the copy.
    top = top_folder(path)
    if top.endswith(".orig") and has_folder(tree, top.removesuffix(".orig")):
        return top.removesuffix(".orig") + path.removeprefix(top)
    return path


def _installed_path(tree: Tree, path: str) -> str:
    """The path from a container's site-packages on, or "" if it has no such prefix."""
    parts = [part for part in parts_of(path) if part not in ("", ".")]
    ends = [index + 1 for index, part in enumerate(parts[:-1]) if part in _INSTALL_FOLDERS]
    if not ends:
        return ""
    prefix, rest = parts[: ends[-1]], parts[ends[-1] :]
    # The folder may be the tree's own, as in a whole environment or in the data of a repository's tests.
    if any(has_folder(tree, "/".join(prefix[start:])) for start in range(len(prefix))):
        return ""
    first = prefix[1] if prefix[0] in ("a", "b") else prefix[0]
    if not first.startswith(".") and part_of(f"{first}/") is Part.UNUSED:
        return ""
    if len(rest) > 1 and rest[0] == tree.location.name and is_package(tree):
        rest = rest[1:]
    return "/".join(rest)


def _meant_paths(tree: Tree, section: Section) -> list[str]:
    """The two sides of a plain diff are one file, and one of them may name a copy that lay elsewhere."""
    old, new = section.paths
    # As in `diff -u core.py core.py.new` and `diff -u core.py.orig core.py`.
    if new.startswith(old) or old.startswith(new):
        return [min(old, new, key=len)]
    paths = [old, new] if section.kind is Kind.DELETE else [new, old]
    present = {path: file for path in paths if (file := file_at(tree, path))}
    if len(present) == 2:
        return [path for path, file in present.items() if _fits_either_way(section, file)] or paths[:1]
    housed = [path for path in paths if has_folder(tree, top_folder(path))]
    return [*present, *housed, *paths][:1]


def _fits_either_way(section: Section, file: File) -> bool:
    for reverse in (False, True):
        try:
            apply_hunks(section, file.content, reverse)
        except Conflict:
            continue
        return True
    return False
