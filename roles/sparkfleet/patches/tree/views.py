"""Read-only views of a source tree: a folder, an archive, or either with changes laid over it."""

import gzip
import os
import shutil
import stat
import sys
import tarfile
import weakref
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import Generic, NamedTuple, TypeVar

from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File, plain_mode, unix_lines
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.trees.access import STATE_FOLDER, Linked, locate

T = TypeVar("T")

NOT_SOURCE = frozenset({".git", "__pycache__", STATE_FOLDER})
LARGEST_ARCHIVE = 8 << 30
_CHUNK = 1 << 20
_DAMAGED = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)
# In bytes. Linux takes 4096 for a whole path, of which the tree's own place needs some.
_LONGEST_NAME = 255
_LONGEST_PATH = 2048


def is_source_path(path: str) -> bool:
    if "\0" in path or _size(path) > _LONGEST_PATH:
        return False
    for part in path.split("/"):
        if part in {"", ".", ".."} or part.lower() in NOT_SOURCE or _size(part) > _LONGEST_NAME:
            return False
    return True


def _size(text: str) -> int:
    return len(text.encode(errors="surrogateescape"))


def check_path(path: str) -> None:
    if not is_source_path(path):
        raise Conflict(f"{path} is not a path inside the source tree")
    if not path.isascii() and sys.getfilesystemencoding() != "utf-8":
        raise InputError(
            f"This locale would spell {path!a} in another way than the nodes. Set LC_ALL=C.UTF-8."
        )


def walk(root: Path) -> Iterator[str]:
    """The paths of the files and links under a folder. Links are not followed."""
    for entry in list(os.scandir(root)):
        if entry.name in NOT_SOURCE:
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from (f"{entry.name}/{path}" for path in walk(Path(entry.path)))
        elif entry.is_symlink() or entry.is_file():
            yield entry.name


def put(root: Path, path: str, file: File | None) -> None:
    """Write into a temporary copy. Real trees are written by the journal alone."""
    target = root / path
    target.unlink(missing_ok=True)
    if file is not None:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(file.content)
        target.chmod(file.mode)


class Tree(ABC):
    location: Path

    @abstractmethod
    def read(self, path: str) -> File | None: ...

    @abstractmethod
    def has_folder(self, path: str) -> bool: ...

    @abstractmethod
    def names(self, folder: str = "") -> set[str]:
        """Those of the files and folders in a folder, or at the top. Empty if there is no such folder."""

    def paths(self) -> Iterator[str]:
        """Those of all its files."""
        for name in sorted(self.names()):
            if self.has_folder(name):
                yield from (f"{name}/{path}" for path in Subtree(self, name).paths())
            else:
                yield name

    def export(self, folder: Path) -> None:
        """Copy everything into an empty folder, so that no write there can reach the original."""
        for name in self.names():
            if self.has_folder(name):
                Subtree(self, name).export(folder / name)
            else:
                put(folder, name, self.read(name))

    def text(self, path: str) -> str | None:
        """With Unix line endings. The planner gives a changed file its own back."""
        file = self.read(path)
        return None if file is None else unix_lines(file.content).decode(errors="surrogateescape")

    def with_text(self, path: str, text: str) -> File:
        old = self.read(path)
        return File(text.encode(errors="surrogateescape"), old.mode if old else 0o644)


class Folder(Tree):
    def __init__(self, root: Path) -> None:
        self.location = root.resolve()

    def locate(self, path: str) -> Path:
        check_path(path)
        try:
            return locate(self.location, path)
        except Linked as link:
            raise Conflict(str(link)) from None

    def read(self, path: str) -> File | None:
        target = self.locate(path)
        return File(target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) if target.is_file() else None

    def has_folder(self, path: str) -> bool:
        return (self.location / path).is_dir()

    def names(self, folder: str = "") -> set[str]:
        return set(os.listdir(self.location / folder)) - NOT_SOURCE if self.has_folder(folder) else set()

    def paths(self) -> Iterator[str]:
        return walk(self.location)

    def export(self, folder: Path) -> None:
        for path in walk(self.location):
            source, copy = self.location / path, folder / path
            real = Path(os.path.realpath(source))
            copy.parent.mkdir(parents=True, exist_ok=True)
            if real != source and real.is_relative_to(self.location):
                copy.symlink_to(os.path.relpath(real, source.parent))
            elif real.is_file():
                shutil.copy(real, copy)


class _Archive(Tree, Generic[T]):
    _members: Mapping[str, T]

    @abstractmethod
    def _chunks(self, member: T) -> Iterator[bytes]: ...

    @abstractmethod
    def _mode(self, member: T) -> int: ...

    @cached_property
    def _folders(self) -> dict[str, set[str]]:
        """The names in each folder."""
        folders: dict[str, set[str]] = {}
        for path in self._members:
            while path:
                path, _, name = path.rpartition("/")
                folders.setdefault(path, set()).add(name)
        return folders

    def read(self, path: str) -> File | None:
        check_path(path)
        member = self._members.get(path)
        return None if member is None else File(b"".join(self._chunks(member)), self._mode(member))

    def has_folder(self, path: str) -> bool:
        return path in self._folders

    def names(self, folder: str = "") -> set[str]:
        return set(self._folders.get(folder, ()))

    def export(self, folder: Path) -> None:
        for path, member in self._members.items():
            target = folder / path
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as stream:
                stream.writelines(self._chunks(member))
            target.chmod(self._mode(member))


class Zip(_Archive[zipfile.ZipInfo]):
    """A wheel or a zipped source tree. Only the members that are asked for are unpacked."""

    def __init__(self, archive: Path) -> None:
        self.location = archive
        self._zip = zipfile.ZipFile(archive)
        self._members = _rooted({m.filename: m for m in self._zip.infolist() if not m.is_dir()})
        _check_size(archive, sum(member.file_size for member in self._members.values()))

    def _chunks(self, member: zipfile.ZipInfo) -> Iterator[bytes]:
        try:
            with self._zip.open(member) as stream:
                while chunk := stream.read(_CHUNK):
                    yield chunk
        except _DAMAGED as error:
            raise InputError(f"{self.location} is damaged ({error}). Download it again.") from None

    def _mode(self, member: zipfile.ZipInfo) -> int:
        return plain_mode(member.external_attr >> 16)


class _Spooled(NamedTuple):
    start: int
    end: int
    mode: int


class Tarball(_Archive[_Spooled]):
    """An sdist. Its files go into one temporary file, as a compressed tar can only be read from its start."""

    def __init__(self, archive: Path) -> None:
        self.location = archive
        self._spool = TemporaryFile()  # noqa: SIM115 (It lives as long as the tree.)
        weakref.finalize(self, self._spool.close)
        members = {}
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile() and (stream := tar.extractfile(member)):
                    start = self._spool.tell()
                    _check_size(archive, start + member.size)
                    shutil.copyfileobj(stream, self._spool)
                    spooled = _Spooled(start, start + member.size, plain_mode(member.mode))
                    members[member.name.removeprefix("./")] = spooled
        self._spool.flush()
        self._members = _rooted(members)

    def _chunks(self, member: _Spooled) -> Iterator[bytes]:
        for start in range(member.start, member.end, _CHUNK):
            yield os.pread(self._spool.fileno(), min(_CHUNK, member.end - start), start)

    def _mode(self, member: _Spooled) -> int:
        return member.mode


def _check_size(archive: Path, size: int) -> None:
    if size > LARGEST_ARCHIVE:
        raise InputError(
            f"{archive} unpacks to more than {LARGEST_ARCHIVE >> 30} GiB. Unpack it, and give the folder."
        )


def _rooted(members: dict[str, T]) -> dict[str, T]:
    """Without the one folder that source archives wrap their files in."""
    tops = {name.partition("/")[0] for name in members}
    prefix = f"{tops.pop()}/" if len(tops) == 1 else ""
    if f"{prefix}__init__.py" in members:
        prefix = ""
    paths = {name.removeprefix(prefix): member for name, member in members.items()}
    return {path: member for path, member in paths.items() if is_source_path(path)}


class Overlay(Tree):
    def __init__(self, base: Tree, files: Mapping[str, File | None] | None = None) -> None:
        self.location = base.location
        self.base = base
        self.files = dict(files or {})

    def read(self, path: str) -> File | None:
        return self.files[path] if path in self.files else self.base.read(path)

    def has_folder(self, path: str) -> bool:
        added = (name for name, file in self.files.items() if file)
        return self.base.has_folder(path) or any(name.startswith(f"{path}/") for name in added)

    def names(self, folder: str = "") -> set[str]:
        prefix = f"{folder}/" if folder else ""
        inside = {
            path.removeprefix(prefix): file for path, file in self.files.items() if path.startswith(prefix)
        }
        deleted = {path for path, file in inside.items() if file is None}
        added = {path.partition("/")[0] for path, file in inside.items() if file}
        return (self.base.names(folder) - deleted) | added

    def export(self, folder: Path) -> None:
        self.base.export(folder)
        for path, file in self.files.items():
            put(folder, path, file)


class Subtree(Tree):
    """One folder of a tree, as if it were the top."""

    def __init__(self, base: Tree, folder: str) -> None:
        self.location = base.location / folder
        self.base = base
        self.folder = folder

    def read(self, path: str) -> File | None:
        return self.base.read(f"{self.folder}/{path}")

    def has_folder(self, path: str) -> bool:
        return self.base.has_folder(f"{self.folder}/{path}")

    def names(self, folder: str = "") -> set[str]:
        return self.base.names(f"{self.folder}/{folder}" if folder else self.folder)


def open_tree(path: Path) -> Tree:
    if path.is_dir():
        return Folder(path)
    remedy = "Give the folder that holds the package, a wheel or an sdist."
    if not path.is_file():
        raise InputError(f"{path} does not exist. {remedy}")
    try:
        return Zip(path) if path.suffix.lower() in {".whl", ".zip"} else Tarball(path)
    except _DAMAGED:
        raise InputError(f"{path} is not a folder or a whole archive. {remedy}") from None
