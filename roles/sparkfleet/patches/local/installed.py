"""What a tree says of the packages in it: their versions, and the files that they came with."""

import base64
import csv
import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File
from sparkfleet.patches.tree.views import Tree

# Where a tree without installer's records states a version. The braces take the package's folder.
_VERSION_FILES = ("{}/_version.py", "{}/version.py", "{}/__init__.py", "PKG-INFO", "pyproject.toml")
_VERSION = re.compile(
    r"""^(?:__version__ *=(?: *version *=)?|version *=|Version:) *["']?(\d[\w.+!-]*)""", re.M
)


class Installed:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._owners: dict[str, dict[str, dict[str, str]]] = {}

    def versions(self, tree: Tree, paths: Iterable[str]) -> dict[str, str]:
        """Finds the installed version of each path's top-level package, if the tree states one."""
        found = {}
        for package in sorted({_top(path) for path in paths}):
            version = ", ".join(self._distributions(package)) or _stated_version(tree, package)
            if version:
                found[package] = version
        return found

    def ships(self, path: str, file: File | None) -> bool | None:
        """Whether an installer left the path in this state. None if no installer's record covers it."""
        listings = self._distributions(_top(path)).values()
        if not listings:
            return None
        hashes = [listing[path] for listing in listings if path in listing]
        if file is None:
            return not hashes
        digest = base64.urlsafe_b64encode(hashlib.sha256(file.content).digest())
        return f"sha256={digest.decode().rstrip('=')}" in hashes

    def _distributions(self, package: str) -> dict[str, dict[str, str]]:
        """Finds the distributions that have files in this package, each with the hashes of its files."""
        if package not in self._owners:
            self._owners[package] = {}
            for name, text in self._records.items():
                if f"\n{package}/" in text or f"\n{package}," in text:
                    rows = csv.reader(text.splitlines())
                    self._owners[package][name] = {row[0]: row[1] for row in rows if len(row) > 1}
        return self._owners[package]

    @cached_property
    def _records(self) -> dict[str, str]:
        records = {}
        for name in sorted(self._tree.names()):
            if not name.endswith(".dist-info"):
                continue
            # No patch can change a package that was installed as symbolic links.
            with suppress(Conflict):
                if text := self._tree.text(f"{name}/RECORD"):
                    records[name.removesuffix(".dist-info")] = f"\n{text}"
        return records


def _top(path: str) -> str:
    return path.partition("/")[0]


def _stated_version(tree: Tree, package: str) -> str:
    for pattern in _VERSION_FILES:
        try:
            text = tree.text(pattern.format(package))
        except Conflict:
            continue
        if text and (match := _VERSION.search(text)):
            return match[1]
    return ""
