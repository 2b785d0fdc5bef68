"""Decides what of a diff concerns a tree that is not the whole repository, such as a wheel.

A pull request also changes tests and docs, which a wheel lacks. Those are left out. But a change that the
package needs and that cannot take effect here is refused, since leaving it out would hide that.
"""

from dataclasses import dataclass

from sparkfleet.patches.kinds.diffs.commits import Commit, histories, paths_of
from sparkfleet.patches.kinds.diffs.paths import DiffPaths
from sparkfleet.patches.kinds.diffs.sections import Kind
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.repository import Part, is_compiled_source, top_folder
from sparkfleet.patches.tree.views import Tree
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.wording import some


@dataclass(frozen=True)
class Scope:
    histories: list[list[Commit]]  # These are to be applied.
    left_out: list[str]  # A kept history has such a path if its file moves into or out of, say, tests/.


def scope_of(tree: Tree, commits: list[Commit], name: str) -> Scope:
    """Raises Conflict for what cannot take effect here, and InputError if the tree is another package."""
    paths = DiffPaths(tree, commits)
    kept = []
    left_out: list[str] = []
    for history in histories(commits):
        own_paths = paths_of(history)
        unused = [path for path in own_paths if paths.is_unused(path)]
        if unused != own_paths:
            kept.append(history)
            left_out.extend(path for path in unused if not paths.has_place(path))
        elif _tree_carries(paths, history):
            kept.append(history)
        else:
            left_out.extend(own_paths)

    if not kept and all(paths.has_place(path) for path in left_out):
        # The files are missing from folders that are here, perhaps because the diff has deleted them.
        return Scope(histories(commits), left_out=[])

    needed = [path for path in paths_of(commits) if not paths.is_unused(path)]
    _refuse_another_package(tree, paths, needed, name)
    _refuse_build_inputs(paths, needed)
    return Scope(kept, left_out)


def _tree_carries(paths: DiffPaths, history: list[Commit]) -> bool:
    """Whether a file that the package does not use belongs in this tree all the same."""
    own_paths = paths_of(history)
    if paths.present.intersection(own_paths):
        return True
    # A checkout carries every file, so it may lack this one because the diff has deleted it.
    ends_deleted = all(section.kind is Kind.DELETE for section in history[-1])
    if paths.in_checkout and ends_deleted:
        return True
    return all(path in paths.new and paths.has_place(path) for path in own_paths)


def _refuse_another_package(tree: Tree, paths: DiffPaths, needed: list[str], name: str) -> None:
    """Without this, a mistyped root would pass every check."""
    if paths.in_package or paths.present:
        return
    if any(paths.has_top_folder(path) for path in needed):
        return
    lacking = set()
    for path in needed:
        if _expects_its_package(paths, path):
            lacking.add(top_folder(path) or path)
    if lacking:
        raise InputError(
            f"{tree.location} does not hold {some(sorted(lacking))}, which {name} changes. "
            "Give the folder that holds the package, or name the subfolder that the paths start from."
        )


def _expects_its_package(paths: DiffPaths, path: str) -> bool:
    """Whether the path only makes sense in a tree that already has the package that it lies in."""
    if paths.part(path) is not Part.CODE or is_compiled_source(path):
        return False
    if path not in paths.new:
        return True
    if paths.in_checkout:
        return False
    # New modules with no __init__.py are meant for a package that should be here already.
    return paths.gets_new_modules(path) and not paths.is_in_new_package(path)


def _refuse_build_inputs(paths: DiffPaths, needed: list[str]) -> None:
    """A tree that is already built has no use for what only a build reads."""
    if paths.in_source_tree:
        return
    absent = [path for path in needed if path not in paths.present]
    otherwise = "or take those hunks out if this version has them or you can do without"

    compiled = [path for path in absent if _is_compiled_by_the_build(paths, path)]
    if compiled:
        raise Conflict(
            f"its change to compiled code ({some(compiled)}) cannot take effect, as this tree is already "
            f"built. Pin a git source, which is built with its patches, {otherwise}"
        )
    build_files = [path for path in absent if paths.part(path) is Part.BUILD]
    if build_files:
        raise Conflict(
            f"its change to {some(build_files)} cannot take effect, as this tree is already built. Pin a git "
            f"source, {otherwise}. A new requirement goes in the stack's `requires`"
        )


def _is_compiled_by_the_build(paths: DiffPaths, path: str) -> bool:
    """Sources that lie inside an installed package do not count, since it compiles those when it runs."""
    if paths.part(path) is Part.COMPILED:
        return not paths.has_top_folder(path)
    if not is_compiled_source(path):
        return False
    if path not in paths.new:
        return not paths.has_parent_folder(path)
    joins_a_package = paths.in_package or paths.has_top_folder(path) or paths.gets_new_modules(path)
    return not joins_a_package
