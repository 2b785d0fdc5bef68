"""Decides what of a diff concerns a tree that is not the whole repository, such as a wheel."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from sparkfleet.patches.kinds.diffs.commits import Commit, histories, new_paths, paths_of
from sparkfleet.patches.kinds.diffs.sections import Kind
from sparkfleet.patches.tree import repository
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.repository import Part, is_compiled_source, top_folder
from sparkfleet.patches.tree.views import Tree
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.wording import some

_IMPORT = re.compile(rb"^\+\s*(?:from|import) +(\w+)", re.MULTILINE)
_STRING = re.compile(rb"""["']([\w./-]+)["']""")


@dataclass(frozen=True)
class Scope:
    histories: list[list[Commit]]  # Those to apply.
    left_out: list[str]  # A kept history has such a path if its file moves into or out of, say, tests/.


def scope_of(tree: Tree, commits: list[Commit], name: str) -> Scope:
    """Raises Conflict for what cannot take effect here, and InputError if the tree is another package."""
    paths = _Paths(tree, commits)
    kept, left_out = [], []
    for history in histories(commits):
        own = paths_of(history)
        if not all(map(paths.is_unused, own)):
            kept.append(history)
            left_out += [path for path in own if paths.is_unused(path) and not paths.has_place(path)]
        elif paths.is_carried(history):
            kept.append(history)
        else:
            left_out += own
    if not kept and all(map(paths.has_place, left_out)):
        # The files are missing from folders that are here, perhaps because the diff has deleted them.
        return Scope(histories(commits), [])

    needed = [path for path in paths_of(commits) if not paths.is_unused(path)]
    paths.check_package(needed, name)
    paths.check_effect(needed)
    return Scope(kept, left_out)


class _Paths:
    """What the paths of one diff are to one tree."""

    def __init__(self, tree: Tree, commits: list[Commit]) -> None:
        self._tree = tree
        self._is_package = repository.is_package(tree)
        self._is_source = repository.is_source_tree(tree)
        self._is_checkout = repository.is_checkout(tree)
        self._new = new_paths(commits)
        self._present = {path for path in paths_of(commits) if tree.read(path)}
        self._new_modules = {top_folder(path) for path in self._new if path.endswith(".py")}
        self._imported: set[str] = set()
        self._strings: set[str] = set()
        for commit in commits:
            for section in commit:
                if self._part(section.new.path) is Part.CODE and section.new.path.endswith(".py"):
                    self._note_uses(section.hunks)

    def _note_uses(self, hunks: bytes) -> None:
        self._imported.update(name.decode() for name in _IMPORT.findall(hunks))
        for line in hunks.split(b"\n"):
            if line.startswith(b"+"):
                self._strings.update(text.decode() for text in _STRING.findall(line))

    def _part(self, path: str) -> Part:
        return Part.CODE if self._is_package else repository.part_of(path)

    def _has_top_folder(self, path: str) -> bool:
        return "/" in path and self._tree.has_folder(top_folder(path))

    def _has_parent(self, path: str) -> bool:
        return "/" in path and self._tree.has_folder(path.rpartition("/")[0])

    def is_unused(self, path: str) -> bool:
        """Whether the installed package does without it."""
        part = self._part(path)
        if self._is_used_by_the_diff(path):
            return False
        if part is Part.UNUSED:
            return not self._is_installed_package(top_folder(path))
        if part is Part.TOOL:
            is_new_package = f"{top_folder(path)}/__init__.py" in self._new
            return not (self._is_source or self._has_top_folder(path) or is_new_package)
        if part is not Part.CODE:
            return path.endswith((".md", ".rst"))
        # Wheels often omit these from inside a package.
        *folders, file = path.split("/")
        is_extra = file in ("README.md", "README.rst") or ("tests" in folders and not self._has_parent(path))
        return is_extra and path not in self._new and path not in self._present

    def _is_installed_package(self, folder: str) -> bool:
        """One may be called docker, say. Careless wheels also install their tests, which nothing uses."""
        if self._is_source or folder in ("", "test", "tests"):
            return False
        return "__init__.py" in self._tree.names(folder)

    def _is_used_by_the_diff(self, path: str) -> bool:
        """Whether code that the diff adds imports it, or spells out its path."""
        first = path.partition("/")[0].removesuffix(".py")
        if path.endswith(".py") and first in self._imported:
            return True
        return path in self._strings or {first, PurePosixPath(path).name} <= self._strings

    def has_place(self, path: str) -> bool:
        """Whether this tree is one that would carry the file."""
        return self._is_checkout or path in self._present or self._has_top_folder(path)

    def is_carried(self, history: list[Commit]) -> bool:
        """Whether the tree has the file, is the place to create it, or may lack it thanks to the diff."""
        paths = paths_of(history)
        if self._present.intersection(paths):
            return True
        if self._is_checkout and all(section.kind is Kind.DELETE for section in history[-1]):
            return True
        return self._new.issuperset(paths) and all(map(self.has_place, paths))

    def check_package(self, needed: list[str], name: str) -> None:
        """Without this, a mistyped root would pass every check."""
        if self._is_package or self._present or any(map(self._has_top_folder, needed)):
            return
        lacking = set()
        for path in needed:
            folder = top_folder(path)
            # New modules with no __init__.py are meant for a package that should be here already.
            is_addition = folder and folder in self._new_modules and f"{folder}/__init__.py" not in self._new
            is_code = self._part(path) is Part.CODE and not is_compiled_source(path)
            if is_code and (path not in self._new or (is_addition and not self._is_checkout)):
                lacking.add(folder or path)
        if lacking:
            raise InputError(
                f"{self._tree.location} does not hold {some(sorted(lacking))}, which {name} changes. "
                "Give the folder that holds the package, or name the subfolder that the paths start from."
            )

    def check_effect(self, needed: list[str]) -> None:
        """A tree that is already built has no use for what only a build reads."""
        if self._is_source:
            return
        absent = [path for path in needed if path not in self._present]
        otherwise = "or take those hunks out if this version has them or you can do without"
        if compiled := [path for path in absent if self._was_compiled(path)]:
            raise Conflict(
                f"its change to compiled code ({some(compiled)}) cannot take effect, as this tree is already "
                f"built. Pin a git source, which is built with its patches, {otherwise}"
            )
        if build := [path for path in absent if self._part(path) is Part.BUILD]:
            raise Conflict(
                f"its change to {some(build)} cannot take effect, as this tree is already built. Pin a git "
                f"source, {otherwise}. A new requirement goes in the stack's `requires`"
            )

    def _was_compiled(self, path: str) -> bool:
        """Sources inside a package are different: it compiles those when it runs."""
        if self._part(path) is Part.COMPILED:
            return not self._has_top_folder(path)
        if not is_compiled_source(path):
            return False
        if path not in self._new:
            return not self._has_parent(path)
        in_new_package = "/" in path and top_folder(path) in self._new_modules
        return not (self._is_package or self._has_top_folder(path) or in_new_package)
