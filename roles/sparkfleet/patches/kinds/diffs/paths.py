"""What the paths of one diff are to one tree: present or new, and used by the package or not."""

import re
from pathlib import PurePosixPath

from sparkfleet.patches.kinds.diffs.commits import Commit, new_paths, paths_of
from sparkfleet.patches.tree import repository
from sparkfleet.patches.tree.repository import Part, top_folder
from sparkfleet.patches.tree.views import Tree

_ADDED_IMPORT = re.compile(rb"^\+\s*(?:from|import) +(\w+)", re.MULTILINE)
_STRING = re.compile(rb"""["']([\w./-]+)["']""")


class DiffPaths:
    def __init__(self, tree: Tree, commits: list[Commit]) -> None:
        self._tree = tree
        self.in_package = repository.is_package(tree)
        self.in_source_tree = repository.is_source_tree(tree)
        self.in_checkout = repository.is_checkout(tree)

        self.new = new_paths(commits)
        self.present = {path for path in paths_of(commits) if tree.read(path)}
        self._folders_with_new_modules = {top_folder(path) for path in self.new if path.endswith(".py")}

        self._added_imports: set[str] = set()
        self._added_strings: set[str] = set()
        for commit in commits:
            for section in commit:
                path = section.new.path
                if self.part(path) is Part.CODE and path.endswith(".py"):
                    self._note_references(section.hunks)

    def part(self, path: str) -> Part:
        """If the tree is a package's own folder, no path in it is the repository's tests or tools."""
        if self.in_package:
            return Part.CODE
        return repository.part_of(path)

    def has_top_folder(self, path: str) -> bool:
        return "/" in path and self._tree.has_folder(top_folder(path))

    def has_parent_folder(self, path: str) -> bool:
        return "/" in path and self._tree.has_folder(path.rpartition("/")[0])

    def has_place(self, path: str) -> bool:
        """Whether this tree is one that would carry the file."""
        return self.in_checkout or path in self.present or self.has_top_folder(path)

    def gets_new_modules(self, path: str) -> bool:
        """Whether the diff adds Python files to the path's top folder."""
        folder = top_folder(path)
        return bool(folder) and folder in self._folders_with_new_modules

    def is_in_new_package(self, path: str) -> bool:
        return f"{top_folder(path)}/__init__.py" in self.new

    def is_unused(self, path: str) -> bool:
        """Whether the installed package does without the file."""
        if self._is_referred_to(path):
            return False
        part = self.part(path)
        if part is Part.CODE:
            return self._is_omitted_from_wheel(path)
        if part is Part.UNUSED:
            return not self._is_installed_package(top_folder(path))
        if part is Part.TOOL:
            is_used = self.in_source_tree or self.has_top_folder(path) or self.is_in_new_package(path)
            return not is_used
        # Among build files and compiled sources, only the documents are of no use.
        return path.endswith((".md", ".rst"))

    def _is_omitted_from_wheel(self, path: str) -> bool:
        """Wheels often omit the READMEs and tests that lie inside a package."""
        if path in self.new or path in self.present:
            return False
        *folders, name = path.split("/")
        if name in ("README.md", "README.rst"):
            return True
        return "tests" in folders and not self.has_parent_folder(path)

    def _is_installed_package(self, folder: str) -> bool:
        """A real package may have a name, such as docker, that in a repository means an unused folder."""
        # Careless wheels also install their tests, which nothing uses.
        if self.in_source_tree or folder in ("", "test", "tests"):
            return False
        return "__init__.py" in self._tree.names(folder)

    def _note_references(self, hunks: bytes) -> None:
        for name in _ADDED_IMPORT.findall(hunks):
            self._added_imports.add(name.decode())
        for line in hunks.split(b"\n"):
            if line.startswith(b"+"):
                for text in _STRING.findall(line):
                    self._added_strings.add(text.decode())

    def _is_referred_to(self, path: str) -> bool:
        """Whether code that the diff adds imports the file, or spells out its path."""
        top_name = path.partition("/")[0].removesuffix(".py")
        if path.endswith(".py") and top_name in self._added_imports:
            return True
        if path in self._added_strings:
            return True
        # The path may be built from pieces, as in root / "tools" / "table.json".
        file_name = PurePosixPath(path).name
        return top_name in self._added_strings and file_name in self._added_strings
