"""Putting back a release's files from another release or node, and keeping what was there."""

import os
import shutil
import tarfile
import time
from collections.abc import Iterable
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.builds import contents, digests, folders
from sparkfleet_runtime.node.builds.contents import Wanted
from sparkfleet_runtime.node.layout import MARK, Layout
from sparkfleet_runtime.node.process import progress


def holds(layout: Layout, wanted: Wanted) -> bool:
    """Whether this node's releases have, between them, all the files that a repair needs."""
    return _needed(wanted).keys() == _find(layout, wanted).keys()


def pack(layout: Layout, name: str, wanted: Wanted) -> str:
    """Returns the path of a tar of those files."""
    archive = parcel(layout, name)
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w") as tar:
        for path, source in _find(layout, wanted).items():
            # tarfile would store a second link to a file without its bytes.
            member = tarfile.TarInfo(path)
            member.size = source.stat().st_size
            member.mode = source.stat().st_mode & 0o755
            with source.open("rb") as file:
                tar.addfile(member, file)
    return str(archive)


def parcel(layout: Layout, name: str) -> Path:
    return layout.root / "builds/work" / f"{name}.tar"


def discard(layout: Layout, name: str) -> None:
    parcel(layout, name).unlink(missing_ok=True)


def restore(layout: Layout, id: str, name: str, wanted: Wanted) -> None:
    """Takes the files from the tar of that name."""
    folder = layout.release(id)
    # A rank that started before this may have loaded the other code.
    (folder / MARK).touch()
    set_aside(layout, folder, wanted)
    with tarfile.open(parcel(layout, name)) as tar:
        members = {member.name: member for member in tar}
        for path, digest in wanted.items():
            target = folder / path
            if target.is_dir() and not target.is_symlink():
                shutil.rmtree(target)
            if path in members and (content := tar.extractfile(members[path])):
                # Never written through: uv's cache and other releases hold the same file by a hard link.
                files.write(target, content.read(), members[path].mode)
            else:
                target.unlink(missing_ok=True)
            if digest and _is_link(digest):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.symlink_to(digest.removeprefix("-> "))
    discard(layout, name)
    gone = [path for path in wanted if contents.is_made_later(path)]
    for path in wanted:
        gone += [os.path.relpath(compiled, folder) for compiled in files.drop_bytecode(folder / path)]
    contents.forget(folder, gone)
    actual = digests.of(folder, _needed(wanted))
    if damaged := [path for path, digest in actual.items() if digest != wanted[path]]:
        raise SparkfleetError(f"{folder / damaged[0]} arrived damaged. Check the disk, and deploy again.")
    contents.restamp(folder)


def set_aside(layout: Layout, folder: Path, paths: Iterable[str]) -> None:
    """Copies these files to builds/edited, since an edit may be the only copy of someone's work."""
    edited = [path for path in paths if (folder / path).is_file() and not contents.is_made_later(path)]
    shelf = layout.root / "builds/edited" / f"{folder.name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for path in edited:
        (shelf / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / path, shelf / path, follow_symlinks=False)
    if edited:
        progress(f"The files that differed are kept in {shelf}")


def _find(layout: Layout, wanted: Wanted) -> dict[str, Path]:
    missing = _needed(wanted)
    found = {}
    for folder in folders.ours(layout, "releases"):
        for path, digest in digests.of(folder, missing).items():
            if digest == missing[path]:
                found[path] = folder / path
                del missing[path]
    return found


def _needed(wanted: Wanted) -> Wanted:
    """The files to copy. Bytecode is not among them: it differs by node, and Python does without it."""
    needed: Wanted = {}
    for path, digest in wanted.items():
        if digest and not _is_link(digest) and not contents.is_made_later(path):
            needed[path] = digest
    return needed


def _is_link(digest: str) -> bool:
    return digest.startswith("-> ")
