"""Checking and hashing a source folder, on the controller or on a node. Writes nothing."""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.artifact import ArtifactError, check, downloads, own, publisher_hashes
from sparkfleet_runtime.artifact.contents import Contents, FolderContents
from sparkfleet_runtime.artifact.files import collecting, opened
from sparkfleet_runtime.artifact.folder import require_folder
from sparkfleet_runtime.artifact.integrity import weight_claims
from sparkfleet_runtime.artifact.summary import Summary, summarize
from sparkfleet_runtime.artifact.walk import Tree, walk
from sparkfleet_runtime.node.artifacts.manifest import VERSION, Files, digest_of, digests
from sparkfleet_runtime.node.files import sha256
from sparkfleet_runtime.node.gauge import Tally, showing
from sparkfleet_runtime.node.layout import Layout

_HASHERS = 8


class SourceListing(TypedDict):
    """The files of a model's folder, and what checking them showed. The controller keeps the last one."""

    version: int
    files: Files
    unhashed: list[str]  # what `complete` adds to `files`
    stamps: dict[str, list[int]]  # of the model's own files
    names: list[str]  # all that the folder held
    include: list[str]
    left_out: list[str]
    summary: Summary | None  # None if the check found problems
    problems: list[str]
    warnings: list[str]


def locate_on_node(layout: Layout, folder: str, revision: str | None) -> str:
    return str(downloads.snapshot_in(Path(folder), revision))


def look_on_node(
    layout: Layout, folder: str, earlier: SourceListing | None, include: list[str]
) -> SourceListing:
    return look(folder, earlier, include)


def complete_on_node(layout: Layout, folder: str, found: SourceListing) -> SourceListing:
    tally = to_hash(found)
    with showing("Hashing the model", tally.text):
        return complete(folder, found, tally)


def survey(folder: str, earlier: SourceListing | None, include: Sequence[str] = ()) -> SourceListing:
    return complete(folder, look(folder, earlier, include))


def look(folder: str, earlier: SourceListing | None, include: Sequence[str]) -> SourceListing:
    """Checks, and hashes nothing. Given the `earlier` listing, opens no file unless one has changed since."""
    return _reporting(lambda: _look(require_folder(folder), earlier, list(include)))


def complete(folder: str, found: SourceListing, tally: Tally | None = None) -> SourceListing:
    """Hashes what `look` left, which may take minutes."""
    if not found["unhashed"]:
        return found
    return _reporting(lambda: _complete(require_folder(folder), found, tally or to_hash(found)))


def to_hash(found: SourceListing) -> Tally:
    return Tally(sum(found["stamps"][path][0] for path in found["unhashed"]))


def _reporting(step: Callable[[], SourceListing]) -> SourceListing:
    try:
        return step()
    except ArtifactError as error:
        problem = str(error)
    except OSError as error:
        problem = f"{error.filename}: cannot be read ({error.strerror}). Mend or remove it."
    return _failed([problem])


def _failed(problems: list[str]) -> SourceListing:
    return SourceListing(
        version=VERSION,
        files={},
        unhashed=[],
        stamps={},
        names=[],
        include=[],
        left_out=[],
        summary=None,
        problems=problems,
        warnings=[],
    )


def _look(root: Path, earlier: SourceListing | None, include: list[str]) -> SourceListing:
    if earlier and _stands(root, earlier, include):
        return earlier
    contents = FolderContents(root)
    report = check(root)
    if not report.ok:
        return _failed(report.problems)

    tree = walk(root, lambda: contents.shards)
    paths = sorted(own.of_folder(contents, tree.files, include))
    for path in paths:
        with opened(root, path):  # It names a link to nothing, a pipe, and a pointer of Git LFS.
            pass
    stamps = {path: _stamp(root / path) for path in paths}
    files = _still_known(root, earlier, stamps) if earlier else {}
    found = SourceListing(
        version=VERSION,
        files=files,
        unhashed=[path for path in paths if path not in files],
        stamps=stamps,
        names=_names(root, tree),
        include=include,
        left_out=own.left_out([*tree.files, *tree.closed], paths),
        summary=summarize(contents, report),
        problems=[],
        warnings=report.warnings,
    )
    return found if found["unhashed"] else _judged(root, found)


def _stands(root: Path, earlier: SourceListing, include: list[str]) -> bool:
    """Whether the listing is still true. One from an older sparkfleet has no `include`, and is not."""
    if earlier["problems"] or earlier.get("include") != include:
        return False
    # One from before clusters of any size is checked anew, and keeps its hashes.
    if "weight_bytes" not in (earlier["summary"] or {}):
        return False
    if _names(root, walk(root, lambda: earlier["files"])) != earlier["names"]:
        return False
    return all(_stamp(root / path) == stamp for path, stamp in earlier["stamps"].items())


def _still_known(root: Path, earlier: SourceListing, stamps: dict[str, list[int]]) -> Files:
    # An older sparkfleet took the publisher's hashes for true without reading the files.
    unread: Collection[str] = () if "include" in earlier else publisher_hashes(root)
    return {
        path: earlier["files"][path]
        for path, stamp in stamps.items()
        if path in earlier["files"] and path not in unread and earlier["stamps"].get(path) == stamp
    }


def _complete(root: Path, found: SourceListing, tally: Tally) -> SourceListing:
    hashed = _hash(root, {path: found["stamps"][path][0] for path in found["unhashed"]}, tally)
    completed = found.copy()
    completed["files"] = dict(sorted({**found["files"], **hashed}.items()))
    completed["unhashed"] = []
    return _judged(root, completed)


def _judged(root: Path, found: SourceListing) -> SourceListing:
    """Holds the weights to the hashes of the publisher and of the download. The check has seen the rest."""
    contents = FolderContents(root)
    judged = found.copy()
    judged["problems"] = disagreements(found["files"], contents)
    for path, digest in digests(found["files"]).items():
        if contents.is_weights(path):
            with collecting(judged["problems"]):
                downloads.require_unchanged(root, path, digest)
    return judged


def disagreements(files: Files, contents: Contents) -> list[str]:
    return [
        f"{path}: its sha256 is {digest_of(files, path)}, the publisher's is {claim.sha256}. "
        "Download the file again. "
        "If you changed it on purpose, put the new hash in the publisher's manifest or sidecar."
        for path, claim in sorted(weight_claims(contents).items())
        if path in files and digest_of(files, path) != claim.sha256
    ]


def _hash(root: Path, sizes: dict[str, int], tally: Tally) -> Files:
    def hash_file(path: str) -> str:
        digest = sha256(root / path)
        tally.add(sizes[path])
        return digest

    with ThreadPoolExecutor(_HASHERS) as pool:
        hashes = list(pool.map(hash_file, sizes))
    return {path: [sizes[path], digest] for path, digest in zip(sizes, hashes, strict=True)}


def _names(root: Path, tree: Tree) -> list[str]:
    return sorted([*tree.files, *tree.closed, *downloads.leftovers(root)])


def _stamp(path: Path) -> list[int]:
    """The ctime shows an edit that kept the mtime."""
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns]
