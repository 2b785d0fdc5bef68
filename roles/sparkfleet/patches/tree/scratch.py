"""A throwaway copy of a tree for scripts to run in. A series makes at most one, and only for a script."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File, plain_mode, with_execute_bit
from sparkfleet.patches.tree.views import Overlay, put, walk

_Stamp = tuple[int, int, int, int]  # inode, mode, size, ctime: a script cannot set the last
_LARGEST_FILE = 1 << 30


class Scratch:
    def __init__(self, tree: Overlay) -> None:
        self._tree = tree
        self._temporary: Path | None = None
        self._laid: dict[str, File | None] = {}
        self._stamps: dict[str, _Stamp] = {}

    def checkout(self) -> Path:
        """The copy, as the tree is now. Call `changes` or `discard` before the next checkout."""
        if self._temporary is None:
            self._temporary = _new_folder()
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
        try:
            _open_folders(self._root)
            now = self._survey()
            paths = sorted(now.keys() | self._stamps)
            touched = [path for path in paths if now.get(path) != self._stamps.get(path)]
            files = {path: self._read(path, now.get(path)) for path in touched}
        except OSError as error:
            path = os.path.relpath(error.filename, self._root)
            raise Conflict(f"the script left {path:.200} unreadable ({error.strerror})") from None
        except RecursionError:
            raise Conflict("the script nested folders too deeply") from None
        self._laid |= files
        return {path: file for path, file in files.items() if file != self._tree.read(path)}

    def discard(self) -> None:
        if self._temporary is not None:
            _remove(self._temporary)
        self._temporary = None

    @property
    def _root(self) -> Path:
        assert self._temporary is not None
        return self._temporary / "root"

    def _survey(self) -> dict[str, _Stamp]:
        if not self._root.is_dir():
            raise Conflict("the script removed its root")
        stamps = {}
        for path in walk(self._root):
            found = (self._root / path).lstat()
            stamps[path] = (found.st_ino, found.st_mode, found.st_size, found.st_ctime_ns)
        return stamps

    def _read(self, path: str, stamp: _Stamp | None) -> File | None:
        if stamp is None:
            return None
        inode, mode, size, _ = stamp
        if size > _LARGEST_FILE:
            raise Conflict(f"the script wrote {path}, which is larger than {_LARGEST_FILE >> 30} GiB")
        if stat.S_ISLNK(mode):
            raise Conflict(f"the script made {path} a symbolic link, and a patch can only carry files")
        content = (self._root / path).read_bytes()
        old = self._tree.read(path)
        if old is None:
            return File(content, plain_mode(mode))
        # Writing a new file and renaming it loses the mode by accident; chmod changes it on purpose.
        on_purpose = inode == self._stamps[path][0] or mode & 0o100
        return File(content, with_execute_bit(old.mode, mode) if on_purpose else old.mode)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Unlike TemporaryDirectory on some Pythons, its removal changes no mode through a script's link."""
    folder = _new_folder()
    try:
        yield folder
    finally:
        _remove(folder)


def _new_folder() -> Path:
    return Path(mkdtemp(prefix="sparkfleet-script-")).resolve()


def _remove(folder: Path) -> None:
    with suppress(OSError, RecursionError):
        _open_folders(folder)
        shutil.rmtree(folder)


def _open_folders(folder: Path) -> None:
    """A script may have taken its owner's rights away, and a folder's mode is no part of a patch."""
    if folder.is_symlink() or not folder.is_dir():
        return
    folder.chmod(0o700)
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            _open_folders(Path(entry.path))
