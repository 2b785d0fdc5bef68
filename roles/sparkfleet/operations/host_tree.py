"""A tree on a host, read piece by piece as a patch asks for it."""

import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path

from pyinfra.connectors.local import LocalConnector

from sparkfleet.operations.errands import Errands
from sparkfleet.operations.sparse_copy import SparseCopy
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File
from sparkfleet.patches.tree.views import NOT_SOURCE, Tree, check_path, is_source_path
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.trees import errand, reading
from sparkfleet_runtime.node.trees.reading import Kind
from sparkfleet_runtime.node.trees.writing import Transaction

# A folder called .git is listed, since it tells a checkout.
_UNLISTED = ["__pycache__"]


class NoTree(InputError):
    """There is nothing at the path."""


class HostTree(Tree):
    """It is also its journal's storage."""

    def __init__(self, errands: Errands, path: str) -> None:
        self._errands = errands
        self.root = path
        self._listings: dict[str, dict[str, Kind]] = {}
        self._files: dict[str, File | None] = {}
        self._linked: dict[str, str] = {}  # Why each of these paths may not be read.
        self._open()
        # The controller may have a folder of the same path, which must not be taken for this one.
        is_here = isinstance(errands.host.connector, LocalConnector)
        self.location = Path(self.root if is_here else f"{errands.host.name}:{self.root}")
        self.copy = SparseCopy(errands, self.root)

    @property
    def tree(self) -> Tree:
        return self

    def read_state(self, name: str) -> bytes:
        if self._is_stale:
            self._open()
        if name not in self._state:
            raise FileNotFoundError(name)
        return self._state[name]

    def write(self, transaction: Transaction) -> None:
        self._is_stale = True
        self._errands.call(errand.write, self.root, transaction)

    def read(self, path: str) -> File | None:
        check_path(path)
        if path not in self._files and path not in self._linked:
            self.fetch([path, *self._wanted_with(path)])
        if path in self._linked:
            raise Conflict(self._linked[path])
        return self._files.get(path)

    def has_folder(self, path: str) -> bool:
        return path in ("", ".") or self._kind(path) in ("folder", "linked folder")

    def names(self, folder: str = "") -> set[str]:
        return self._entries(folder).keys() - NOT_SOURCE

    def export(self, folder: Path) -> None:
        self._files = self.copy.lay_out(folder) | self._files

    def fetch(self, paths: Iterable[str]) -> None:
        """Reads in one call those of these files that are there, ahead of need."""
        unread = set(filter(is_source_path, paths)) - self._files.keys() - self._linked.keys()
        wanted = sorted(filter(self._may_be_file, unread))
        if not wanted:
            return
        found = self._errands.call(reading.read, self.root, wanted)
        self._linked |= found["linked"]
        for path, content in found["files"].items():
            self._files[path] = File(content["data"], content["mode"]) if content else None

    def _open(self) -> None:
        opened = self._errands.call(reading.open_tree, self.root)
        if opened is None:
            raise NoTree(f"{self.root} does not exist. Give the folder that holds the package.")
        self.root = opened["root"]
        self.machine = opened["machine"]
        self._state = opened["state"]
        self._is_stale = False
        self._listings.clear()
        self._files.clear()
        self._linked.clear()

    def _wanted_with(self, path: str) -> list[str]:
        """Whoever reads one installer's record reads them all."""
        if not path.endswith(".dist-info/RECORD"):
            return []
        return [f"{name}/RECORD" for name in self.names() if name.endswith(".dist-info")]

    def _may_be_file(self, path: str) -> bool:
        """Where a link is on the way, only the host can tell."""
        parts = path.split("/")
        for depth in range(1, len(parts)):
            if self._kind("/".join(parts[:depth])) in ("link", "linked folder"):
                return True
        return self._kind(path) not in (None, "folder")

    def _kind(self, path: str) -> Kind | None:
        folder, _, name = path.rstrip("/").rpartition("/")
        return self._entries(folder).get(name)

    def _entries(self, folder: str) -> dict[str, Kind]:
        if not self.has_folder(folder):
            return {}
        if folder not in self._listings:
            # Others come along, so that a walk through the whole tree takes only a few calls.
            folders = [folder, *(other for other in self._unlisted() if other != folder)]
            self._listings |= self._errands.call(reading.listings, self.root, folders, _UNLISTED)
        return self._listings[folder]

    def _unlisted(self) -> Iterator[str]:
        for folder, entries in self._listings.items():
            for name, kind in entries.items():
                if kind == "folder" and (path := posixpath.join(folder, name)) not in self._listings:
                    yield path
