"""Read-only views of a source tree: a folder, an archive, or either with changes laid over it."""

import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TypeVar

from sparkfleet.patches.files import File, plain_mode, unix_lines
from sparkfleet.patches.verdicts import Conflict
from sparkfleet_runtime.errors import InputError

T = TypeVar("T")

STATE_FOLDER = ".sparkfleet-patches"
NOT_SOURCE = frozenset({".git", "__pycache__", STATE_FOLDER})


def is_source_path(path: str) -> bool:
    return all(part not in {"", ".", ".."} and part.lower() not in NOT_SOURCE for part in path.split("/"))


def check_path(path: str) -> None:
    if not is_source_path(path):
        raise Conflict(f"{path} is not a path inside the source tree")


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
    def export(self, folder: Path) -> None:
        """Copy everything into an empty folder, so that no write there can reach the original."""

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
        target = self.location / path
        if not Path(os.path.realpath(target)).is_relative_to(self.location):
            raise Conflict(f"{path} leads out of {self.location} through a symbolic link")
        if target.is_symlink():
            raise Conflict(f"{path} is a symbolic link; patch the file that it points to")
        return target

    def read(self, path: str) -> File | None:
        target = self.locate(path)
        return File(target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) if target.is_file() else None

    def has_folder(self, path: str) -> bool:
        return (self.location / path).is_dir()

    def export(self, folder: Path) -> None:
        for path in walk(self.location):
            source, copy = self.location / path, folder / path
            real = Path(os.path.realpath(source))
            copy.parent.mkdir(parents=True, exist_ok=True)
            if real != source and real.is_relative_to(self.location):
                copy.symlink_to(os.path.relpath(real, source.parent))
            elif real.is_file():
                shutil.copy(real, copy)


class _Archive(Tree):
    _paths: Mapping[str, object]

    @cached_property
    def _folders(self) -> set[str]:
        direct = {path.rpartition("/")[0] for path in self._paths}
        return direct | {str(parent) for folder in direct for parent in PurePosixPath(folder).parents}

    def has_folder(self, path: str) -> bool:
        return path in self._folders

    def export(self, folder: Path) -> None:
        for path in self._paths:
            put(folder, path, self.read(path))


class Zip(_Archive):
    """A wheel or a zipped source tree. Only the members that are asked for are unpacked."""

    def __init__(self, archive: Path) -> None:
        self.location = archive
        self._zip = zipfile.ZipFile(archive)
        self._paths = self._members = _rooted({m.filename: m for m in self._zip.infolist() if not m.is_dir()})

    def read(self, path: str) -> File | None:
        check_path(path)
        member = self._members.get(path)
        return (
            None if member is None else File(self._zip.read(member), plain_mode(member.external_attr >> 16))
        )


class Tarball(_Archive):
    """An sdist. Held in memory, since a compressed tar can only be read from its start."""

    def __init__(self, archive: Path) -> None:
        self.location = archive
        files = {}
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile() and (stream := tar.extractfile(member)):
                    files[member.name.removeprefix("./")] = File(stream.read(), plain_mode(member.mode))
        self._paths = self._files = _rooted(files)

    def read(self, path: str) -> File | None:
        check_path(path)
        return self._files.get(path)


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

    def export(self, folder: Path) -> None:
        self.base.export(folder)
        for path, file in self.files.items():
            put(folder, path, file)


def open_tree(path: Path) -> Tree:
    if path.is_dir():
        return Folder(path)
    remedy = "Give the folder that holds the package, a wheel or an sdist."
    if not path.is_file():
        raise InputError(f"{path} does not exist. {remedy}")
    try:
        return Zip(path) if path.suffix.lower() in {".whl", ".zip"} else Tarball(path)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError):
        raise InputError(f"{path} is not a folder or a whole archive. {remedy}") from None
