"""Follows a repository's folders to where a wheel ships them."""

from collections.abc import Iterator

from sparkfleet.patches.kinds.diffs.commits import Commit, paths_of
from sparkfleet.patches.tree.repository import Part, is_source_tree, part_of, top_folder
from sparkfleet.patches.tree.views import Tree, is_source_path

# A wheel has the content of these folders without the folder itself.
_PACKAGE_PARENTS = ("src", "python")
_VENDORED = ("3rdparty", "third_party")


def as_shipped(tree: Tree, commits: list[Commit]) -> list[Commit]:
    """For example, FlashInfer's csrc/ is flashinfer/data/csrc/, and src/transformers/ is transformers/."""
    if is_source_tree(tree):
        return commits
    by_folder: dict[str, list[str]] = {}
    for path in paths_of(commits):
        if "/" in path and is_source_path(path):
            by_folder.setdefault(_unit(path), []).append(path)
    # In a site-packages, another package's data/csrc is not the one that the diff means.
    named = [folder for folder in by_folder if "__init__.py" in tree.names(folder)]

    moves = {}
    for folder, paths in by_folder.items():
        if folder not in named and part_of(f"{folder}/") not in (Part.UNUSED, Part.TOOL):
            home = _home(tree, folder, paths, named)
            moves.update({path: home + path.removeprefix(folder) for path in paths})
    return [[section.moved(lambda path: moves.get(path, path)) for section in commit] for commit in commits]


def _unit(path: str) -> str:
    """The folder that a wheel would ship in one place."""
    parts = path.split("/")
    is_wrapped = len(parts) > 2 and parts[0] in _PACKAGE_PARENTS + _VENDORED
    return "/".join(parts[:2]) if is_wrapped else parts[0]


def _home(tree: Tree, folder: str, paths: list[str], named: list[str]) -> str:
    """Where the tree has that folder. Without a sure answer the paths stay, and are then found missing."""
    homes = [home for home in _possible_homes(tree, folder, named) if tree.has_folder(home)]
    proven = []
    for home in homes:
        if any(tree.read(home + path.removeprefix(folder)) for path in paths):
            proven.append(home)
    if len(proven) == 1:
        return proven[0]
    packages = [name for name in tree.names() if "." not in name]
    is_sure = len(homes) == 1 and (named or len(packages) == 1 or top_folder(folder) in _PACKAGE_PARENTS)
    return homes[0] if is_sure else folder


def _possible_homes(tree: Tree, folder: str, named: list[str]) -> Iterator[str]:
    yield folder
    wrapper, _, name = folder.rpartition("/")
    if wrapper in _PACKAGE_PARENTS:
        yield name
    for package in named or tree.names():
        yield f"{package}/data/{folder}"
        if wrapper in _VENDORED:
            yield f"{package}/data/{name}"
