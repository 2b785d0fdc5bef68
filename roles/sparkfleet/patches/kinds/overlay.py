"""A folder of whole files that take the place of a package's, as a recipe copies or mounts them."""

import codecs
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from sparkfleet.patches.kinds.options import LARGEST_PATCH, Options
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File, plain_mode, unix_lines
from sparkfleet.patches.tree.repository import Part, is_package, part_of, top_folder
from sparkfleet.patches.tree.views import Tree, walk
from sparkfleet.patches.verdicts import Proposal, Target, Verdict
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.wording import some

MOST_FILES = 5000
NO_FILE = "none"

_LITTER = re.compile(r"(^|/)\.|(\.(pyc|orig|rej|bak)|~)$")
_CONTAINER_PREFIX = re.compile(r"^(.*/)?(site|dist)-packages/")
_PATCH_SUFFIXES = (".diff", ".patch", ".sh")


def fingerprint(file: File | None) -> str:
    """What the record holds of a file that is replaced."""
    if file is None:
        return NO_FILE
    return hashlib.sha256(unix_lines(file.content)).hexdigest()[:16]


@dataclass(frozen=True)
class OverlayFolder:
    name: str
    origin: str
    files: Mapping[str, File]  # By their paths in the folder.
    subdir: str
    replaces: Mapping[str, str]

    @classmethod
    def load(cls, name: str, folder: Path, options: Options) -> "OverlayFolder":
        return cls(name, str(folder.resolve()), _read(folder), options.subdir, options.replaces)

    @property
    def digest(self) -> str:
        files = {path: (file.sha256, file.mode) for path, file in self.files.items()}
        inputs = json.dumps([self.subdir, files, dict(self.replaces)], sort_keys=True)
        return hashlib.sha256(inputs.encode()).hexdigest()

    def record(self, tree: Tree) -> dict[str, str]:
        """The fingerprint of each file that it replaces. One that is on record stays as it is."""
        return {path: self.replaces.get(path) or fingerprint(tree.read(path)) for path in self._placed(tree)}

    def changed_underneath(self, tree: Tree) -> list[str]:
        """The files that are neither the ones on record nor already its own."""
        placed = self._placed(tree)
        changed = []
        for path, recorded in self.record(tree).items():
            if fingerprint(tree.read(path)) not in (recorded, fingerprint(placed[path])):
                changed.append(path)
        return changed

    def plan(self, target: Target) -> Proposal:
        tree = target.tree
        if changed := self.changed_underneath(tree):
            lines = [f'"{path}" = "{fingerprint(tree.read(path))}"' for path in changed]
            raise Conflict(
                f"{some(changed)} changed underneath it, and replacing would undo that",
                "\n".join(["Once your copies have taken that change in, its `replaces` is:", *lines]),
            )
        placed = self._placed(tree)
        if strangers := _other_packages(tree, placed):
            raise Conflict(
                f"it also overlays {some(strangers)}, which this tree lacks. Give each package's files a "
                "folder of their own, and each package a source"
            )
        files: dict[str, File | None] = {}
        added = 0
        for path, file in placed.items():
            old = tree.read(path)
            if old is None:
                added += 1
                files[path] = file
            elif fingerprint(old) != fingerprint(file):
                files[path] = replace(file, mode=old.mode)
        if not files:
            return Proposal(Verdict.APPLIED, "its files are already there")
        reason = f"it replaces {len(files) - added} and adds {added} of the tree's files"
        if left_out := len(self.files) - len(placed):
            reason += f", and leaves out {left_out} that no installed package uses"
        return Proposal(Verdict.APPLIES, reason, files)

    def _placed(self, tree: Tree) -> dict[str, File]:
        """Its files by their paths in the tree, without the notes and tests that lie beside the package."""
        if self.subdir and not tree.has_folder(self.subdir):
            raise InputError(f"{tree.location} has no folder {self.subdir}, which {self.name} is to overlay.")
        home, files = self._find_home(tree)
        placed = {}
        for path, file in files.items():
            full = _join(home, path)
            is_beside = not top_folder(path) or not home
            if is_beside and part_of(path) is Part.UNUSED and not self._is_known(tree, full):
                continue
            placed[full] = file
        return placed

    def _find_home(self, tree: Tree) -> tuple[str, dict[str, File]]:
        """The folder of the tree that its paths start from, and its files without the recipe's folders."""
        readings = list(_without_wrappers(self.files))
        for files in readings:
            code = [path for path in files if part_of(path) is not Part.UNUSED]
            if any(self._is_known(tree, _join(self.subdir, path)) for path in code):
                return self.subdir, files
            folders = set(filter(None, map(top_folder, code)))
            if any(tree.has_folder(_join(self.subdir, folder)) for folder in folders):
                return self.subdir, files
        if self.subdir:
            return self.subdir, readings[0]

        # Its paths may start inside a package. Each has an __init__.py, so that file tells nothing.
        files = readings[0]
        telling = [path for path in files if path != "__init__.py"]
        homes = []
        for name in filter(tree.has_folder, sorted(tree.names())):
            if any(self._is_known(tree, f"{name}/{path}") for path in telling):
                homes.append(name)
        if len(homes) == 1:
            return homes[0], files
        if homes:
            raise InputError(f"{self.name} could overlay {some(homes)}. Name one as its subfolder.")

        if all(f"{top_folder(path)}/__init__.py" in files for path in files):
            return "", files  # It brings whole packages of its own.
        raise InputError(
            f"{tree.location} has no place for {some(files, 3)}, which {self.name} holds. Lay the folder "
            "out as the package is, or name the subfolder that its paths start from."
        )

    def _is_known(self, tree: Tree, path: str) -> bool:
        """The record counts too, so that a file which upstream has moved shows as changed."""
        return path in self.replaces or tree.read(path) is not None


def _other_packages(tree: Tree, files: Mapping[str, File]) -> list[str]:
    """The folders that get modules, and are neither in the tree nor brought whole."""
    if is_package(tree):
        return []
    folders = {top_folder(path) for path in files if path.endswith(".py")} - {""}
    return sorted(
        name for name in folders if not tree.has_folder(name) and f"{name}/__init__.py" not in files
    )


def _join(folder: str, path: str) -> str:
    return f"{folder}/{path}" if folder else path


def _without_wrappers(files: Mapping[str, File]) -> Iterator[dict[str, File]]:
    """The files as they lie, and then without each folder that holds all of them."""
    current = {_CONTAINER_PREFIX.sub("", path): file for path, file in files.items()}
    while True:
        yield current
        code = {path: file for path, file in current.items() if part_of(path) is not Part.UNUSED}
        tops = set(map(top_folder, code))
        if len(tops) != 1 or "" in tops:
            return
        current = {path.partition("/")[2]: file for path, file in code.items()}


def _read(folder: Path) -> dict[str, File]:
    too_large = InputError(
        f"{folder} holds more than {MOST_FILES:,} files or {LARGEST_PATCH >> 20} MiB. "
        "Keep only the changed files in it, or pin a git source."
    )
    paths = sorted(islice(walk(folder), MOST_FILES + 1))
    if len(paths) > MOST_FILES:
        raise too_large
    files = {}
    size = 0
    for path in paths:
        if _LITTER.search(path):
            continue
        file = folder / path
        if file.is_symlink():
            raise InputError(f"{file} is a symbolic link. Put the file itself into the overlay.")
        if "/" not in path and path.lower().endswith(_PATCH_SUFFIXES):
            raise InputError(
                f"{folder} has no run.sh, so it would overlay the package, but it holds {path}. "
                "Name each patch in it, or keep the package's files in a folder of their own."
            )
        found = file.stat()
        size += found.st_size
        if size > LARGEST_PATCH:
            raise too_large
        content = unix_lines(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        files[path] = File(content, plain_mode(found.st_mode))
    if not files:
        raise InputError(f"{folder} holds no files. Give a folder with a run.sh, or with a package's files.")
    return files
