"""A throwaway copy of a tree for scripts to run in. A series makes at most one, and only for a script."""

import stat
from pathlib import Path
from tempfile import TemporaryDirectory

from sparkfleet.patches.files import File, plain_mode, with_execute_bit
from sparkfleet.patches.trees import Overlay, put, walk
from sparkfleet.patches.verdicts import Conflict

_Stamp = tuple[int, int, int, int]  # inode, mode, size, ctime: a script cannot set the last


class Scratch:
    def __init__(self, tree: Overlay) -> None:
        self._tree = tree
        self._temporary: TemporaryDirectory[str] | None = None
        self._laid: dict[str, File | None] = {}
        self._stamps: dict[str, _Stamp] = {}

    def checkout(self) -> Path:
        """The copy, as the tree is now. Call `changes` or `discard` before the next checkout."""
        if self._temporary is None:
            self._temporary = TemporaryDirectory(prefix="sparkfleet-script-", ignore_cleanup_errors=True)
            self._root.mkdir()
            self._tree.export(self._root)
        else:
            for path in self._laid.keys() | self._tree.files.keys():
                put(self._root, path, self._tree.read(path))
        self._laid = dict(self._tree.files)
        self._stamps = self._survey()
        return self._root

    def changes(self) -> dict[str, File | None]:
        """The files that differ from the tree since the checkout."""
        now = self._survey()
        touched = sorted(
            path for path in now.keys() | self._stamps if now.get(path) != self._stamps.get(path)
        )
        files = {path: self._read(path, now.get(path)) for path in touched}
        self._laid |= files
        return {path: file for path, file in files.items() if file != self._tree.read(path)}

    def discard(self) -> None:
        if self._temporary is not None:
            self._temporary.cleanup()
        self._temporary = None

    @property
    def _root(self) -> Path:
        assert self._temporary is not None
        return Path(self._temporary.name).resolve() / "root"

    def _survey(self) -> dict[str, _Stamp]:
        if not self._root.is_dir():
            raise Conflict("the script removed its root")
        found = {path: (self._root / path).lstat() for path in walk(self._root)}
        return {path: (s.st_ino, s.st_mode, s.st_size, s.st_ctime_ns) for path, s in found.items()}

    def _read(self, path: str, stamp: _Stamp | None) -> File | None:
        if stamp is None:
            return None
        inode, mode, _, _ = stamp
        if stat.S_ISLNK(mode):
            raise Conflict(f"the script made {path} a symbolic link, and a patch can only carry files")
        content = (self._root / path).read_bytes()
        if bytes(self._root) in content:
            raise Conflict(
                f"the script wrote its root's path into {path}, which would be wrong in the real tree"
            )
        old = self._tree.read(path)
        if old is None:
            return File(content, plain_mode(mode))
        # Writing a new file and renaming it loses the mode by accident; chmod changes it on purpose.
        on_purpose = inode == self._stamps[path][0] or mode & 0o100
        return File(content, with_execute_bit(old.mode, mode) if on_purpose else old.mode)
