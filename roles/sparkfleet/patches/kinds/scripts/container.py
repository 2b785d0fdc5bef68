"""Lays out a container's folders: the copy of the tree, /tmp, programs and the script's files."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from sparkfleet.patches.confinement.job import is_under
from sparkfleet.patches.kinds.scripts import forms, readable
from sparkfleet.patches.kinds.scripts.mounts import USUAL_SITE, expanded
from sparkfleet.patches.kinds.scripts.pretend.sparkfleet_pretend.programs import PROGRAMS
from sparkfleet.patches.kinds.scripts.pretend.sparkfleet_pretend.view import (
    PATH,
    RECIPE_FOLDERS,
    TEMPORARY,
    View,
)
from sparkfleet.patches.tree.conflict import Conflict

_PYTHONS = ("python", "python3", *(f"python3.{minor}" for minor in range(9, 16)))
_START_PROGRAM = (
    "import sys; sys.path.append(sys.argv.pop(1)); import sparkfleet_pretend.programs as p; p.main()"
)
_PROGRAM_FOLDER = re.compile(r"/usr(/local)?/bin|/bin|/.*(env|conda)[^/]*/bin")
_JUNK = (".DS_Store", "__pycache__")
_MOST_COPIED = 256 << 20


def kept_in_tmp(paths: Sequence[Path]) -> list[str]:
    """The entries of /tmp that hold these real paths. A script gets a /tmp of its own for all other names."""
    found = [TEMPORARY.match(str(path)) for path in paths]
    return sorted({match[0] for match in found if match})


def quoted_by_tree(text: str, root: Path) -> list[str]:
    """The text's paths in /tmp that the tree's code holds too. They are what the script searches for."""
    paths = {path for path in PATH.findall(text) if TEMPORARY.match(path) and not path.endswith("/tmp")}
    found: set[str] = set()
    if paths:
        for file in root.rglob("*.py"):
            if file.is_file() and b"/tmp/" in (content := file.read_bytes()):
                found.update(paths.intersection(PATH.findall(content.decode(errors="replace"))))
    return sorted(found)


def place_of_tree(mounts: Mapping[str, str]) -> str:
    """The copy really lies at one mount, since `find`, `patch` and `git apply` do not follow links."""
    return next((mount for mount, subfolder in mounts.items() if not subfolder), USUAL_SITE)


@contextmanager
def mounted(view: View, copy: Path) -> Iterator[None]:
    """Moves the copy to its place in the container, and back."""
    root = Path(view.root)
    root.parent.mkdir(parents=True, exist_ok=True)
    for mount, subfolder in view.mounts.items():
        link = Path(view.top + mount)
        if link != root:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(root / subfolder, link.parent))
    copy.rename(root)
    yield
    # A link in its place would have us move a folder that is not the script's.
    if os.path.realpath(root) != view.root or not os.path.isdir(root):
        raise Conflict("the script removed its root")
    root.chmod(0o700)
    root.rename(copy)


def add_programs(view: View, text: str) -> None:
    """The stand-ins, on the PATH and wherever the text calls them by a whole path."""
    python = shlex.quote(sys.executable)
    pretend = shlex.quote(str(readable.PRETEND))
    lines = {}
    for name in _PYTHONS:
        lines[name] = f'PYTHONPATH={pretend}${{PYTHONPATH:+:$PYTHONPATH}} exec {python} "$@"'
    for name in PROGRAMS:
        lines[name] = f'exec {python} -I -S -B -X utf8 -c {shlex.quote(_START_PROGRAM)} {pretend} {name} "$@"'
    # Recipes are written for GNU sed, which a Mac has under this name if at all.
    if sed := shutil.which("gsed"):
        lines["sed"] = f'exec {shlex.quote(sed)} "$@"'
    programs = Path(view.programs)
    programs.mkdir()
    for name, line in lines.items():
        (programs / name).write_bytes(os.fsencode(f"#!/bin/sh\n{line}\n"))
        (programs / name).chmod(0o755)
    (programs / "activate").touch()
    environments = [mount.partition("/lib/")[0] for mount in view.mounts if "/lib/" in mount]
    named = filter(_PROGRAM_FOLDER.fullmatch, map(os.path.dirname, PATH.findall(text)))
    for folder in sorted({*named, *(f"{prefix}/bin" for prefix in environments)}):
        link = Path(view.top + folder)
        if not view.mount_of(folder) and os.path.realpath(link) == str(link) and not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(programs)


def add_files_by_name(view: View, text: str, folder: Path, files: Sequence[Path]) -> None:
    """An image has the recipe's files in a folder such as /opt/patches. They are those beside the script."""
    beside = {f"/{file.relative_to(folder)}": file for file in files}
    copies = {}
    for named in sorted(set(PATH.findall(f"{text}\n{expanded(text)}"))):
        if not named.startswith(RECIPE_FOLDERS) or view.mount_of(named) or is_under(named, view.kept):
            continue
        for path, file in _meant_by(named, beside).items():
            target = Path(view.top + path)
            if os.path.realpath(target) == str(target) and not any(map(os.path.isfile, target.parents)):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, target)
                target.chmod(target.stat().st_mode | 0o600)
                copies[target] = file
    # Only now are the paths by which they name each other known.
    for target, file in copies.items():
        if target.is_file():
            target.write_bytes(as_run(view, file))


def _meant_by(path: str, beside: Mapping[str, Path]) -> dict[str, Path]:
    """The files beside the script for which a container's path, or a pattern such as *.patch, stands."""
    parent, name = os.path.split(path)
    if "*" in name and name.strip("*") and not re.search(r"[*$]", parent):
        nearest = [tail for tail in beside if tail.count("/") == 1]
        return {parent + tail: beside[tail] for tail in nearest if fnmatchcase(tail[1:], name)}
    tails = [tail for tail in beside if path.endswith(tail) and path != tail]
    if not tails:
        return {}
    return {path: beside[max(tails, key=len)]}


def copy_own_folder(view: View, script: Path, files: Sequence[Path], target: Path) -> None:
    """A shell cannot be led to the copy while it runs, so it runs from a copy with other paths.

    What is closed to the script is there as a link. Reading that is refused, whereas a gap could go unseen.
    """
    room = _MOST_COPIED
    copied = set()
    for file in dict.fromkeys([script, *files]):
        size = file.stat().st_size
        if size <= room:
            room -= size
            copy = target / file.relative_to(script.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(as_run(view, file))
            copy.chmod(file.stat().st_mode & 0o777 | 0o600)
            copied.add(file.parent)
    folders = {folder for parent in copied for folder in [parent, *parent.parents]}
    for folder in folders:
        if folder.is_relative_to(script.parent):
            _link_the_rest(folder, target / folder.relative_to(script.parent))
    _link_the_rest(script.parent.parent, target.parent)


def _link_the_rest(folder: Path, copy: Path) -> None:
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    for name in names[: readable.MOST_NEIGHBOURS]:
        if name not in _JUNK and not name.startswith(".git") and not os.path.lexists(copy / name):
            (copy / name).symlink_to(folder / name)


def as_run(view: View, file: Path) -> bytes:
    """The file as a shell and its tools need it. Other files stay as they are."""
    content = file.read_bytes()
    language = forms.language(file)
    if file.suffix.lower() in forms.DIFF_SUFFIXES:
        # A diff of a file with CRLF has those endings only in its hunks.
        saved_with_crlf = content.count(b"\n") == content.count(b"\r\n")
        return forms.clean(content) if saved_with_crlf else content
    if language in ("bash", "sh"):
        return os.fsencode(view.moved(os.fsdecode(forms.clean(content))))
    if language and os.access(file, os.X_OK):
        return forms.clean(content)
    return content


@contextmanager
def prepared_in_place(view: View, files: Sequence[Path]) -> Iterator[None]:
    """For a shell script that lies in the tree, and may find its way from there."""
    changed = {}
    for file in files:
        if not file.is_symlink() and (content := as_run(view, file)) != file.read_bytes():
            changed[file] = file.read_bytes()
            file.chmod(file.stat().st_mode | 0o200)
            file.write_bytes(content)
    yield
    for file, content in changed.items():
        if os.path.realpath(file) == str(file) and file.is_file():
            file.write_bytes(content)
