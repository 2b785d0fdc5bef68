"""Checking and hashing a source folder, on the controller or on a node. Writes nothing."""

import os
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.artifact import ArtifactError, check, publisher_hashes
from sparkfleet_runtime.artifact.contents import FolderContents
from sparkfleet_runtime.artifact.folder import require_folder
from sparkfleet_runtime.artifact.summary import Summary, summarize
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.transfer.manifest import VERSION, Files, sha256

MOST_FILES = 10_000
_DEEPEST = 16
_HASHERS = 8


class Survey(TypedDict):
    version: int
    files: Files
    unhashed: list[str]  # what `complete` adds to `files`
    stamps: dict[str, list[int]]
    summary: Summary | None  # None if there are problems
    rank_bytes: int
    problems: list[str]
    warnings: list[str]


def look_on_node(layout: Layout, folder: str, earlier: Survey | None) -> Survey:
    return look(folder, earlier)


def complete_on_node(layout: Layout, folder: str, found: Survey) -> Survey:
    return complete(folder, found)


def survey(folder: str, earlier: Survey | None) -> Survey:
    return complete(folder, look(folder, earlier))


def look(folder: str, earlier: Survey | None) -> Survey:
    """Checks, and hashes nothing. Given the `earlier` survey, opens no file unless one has changed since."""
    return _reporting(lambda: _look(require_folder(folder), earlier))


def complete(folder: str, found: Survey) -> Survey:
    """Hashes what `look` left, which may take minutes."""
    return _reporting(lambda: _complete(require_folder(folder), found)) if found["unhashed"] else found


def _reporting(step: Callable[[], Survey]) -> Survey:
    try:
        return step()
    except ArtifactError as error:
        problem = str(error)
    except OSError as error:
        problem = f"{error.filename}: cannot be read ({error.strerror}). Mend or remove it."
    return Survey(
        version=VERSION,
        files={},
        unhashed=[],
        stamps={},
        summary=None,
        rank_bytes=0,
        problems=[problem],
        warnings=[],
    )


def _look(root: Path, earlier: Survey | None) -> Survey:
    found = _list(root)
    seen = earlier["stamps"] if earlier else {}
    hashed = earlier["files"] if earlier else {}
    same = {path for path, status in found.items() if path in seen and _unchanged(status, seen[path])}
    # A survey from before plain models has no summary. Its hashes hold, but not its verdict.
    if earlier and "summary" in earlier and same == found.keys() == seen.keys():
        return earlier

    report = check(root)
    files = {path: hashed[path] for path in same & hashed.keys()}
    unhashed, summary = [], None
    if report.ok:
        contents = FolderContents(root)
        needed = set(contents.needed(found))
        published = publisher_hashes(root)
        # Every node hashes what it receives, so a file seen for the first time need not be read twice.
        files |= {path: published[path] for path in published.keys() - hashed.keys()}
        files = {path: entry for path, entry in files.items() if path in needed}
        unhashed = sorted(needed - files.keys())
        report.problems += disagreements(files, published)
        summary = summarize(contents, report)
    return Survey(
        version=VERSION,
        files=dict(sorted(files.items())),
        unhashed=unhashed,
        stamps={path: _stamp(status) for path, status in found.items()},
        summary=summary,
        rank_bytes=report.rank_bytes,
        problems=report.problems,
        warnings=report.warnings,
    )


def _complete(root: Path, found: Survey) -> Survey:
    hashed = _hash(root, {path: found["stamps"][path][0] for path in found["unhashed"]})
    completed = found.copy()
    completed["files"] = dict(sorted({**found["files"], **hashed}.items()))
    completed["unhashed"] = []
    completed["problems"] = found["problems"] + disagreements(hashed, publisher_hashes(root))
    return completed


def disagreements(files: Files, published: Files) -> list[str]:
    return [
        f"{path}: its sha256 is {files[path][1]}, the publisher's is {digest}. Download the file again."
        for path, (_, digest) in sorted(published.items())
        if path in files and files[path][1] != digest
    ]


def _hash(root: Path, sizes: dict[str, int]) -> Files:
    with ThreadPoolExecutor(_HASHERS) as pool:
        return dict(pool.map(lambda path: (path, (sizes[path], sha256(root / path))), sizes))


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns]


def _unchanged(status: os.stat_result, stamp: list[int]) -> bool:
    # ctime shows an edit that kept the mtime, but our own hard links move it too.
    compared = 4 if status.st_nlink == 1 else 3
    return _stamp(status)[:compared] == stamp[:compared]


def _list(root: Path) -> dict[str, os.stat_result]:
    found = {}
    for count, (path, status) in enumerate(_walk(root, 0)):
        if count == MOST_FILES:
            raise ArtifactError(f"{root}: holds over {MOST_FILES:,} files. Name the model's own folder.")
        if stat.S_ISREG(status.st_mode):
            found[str(path.relative_to(root))] = status
    return found


def _walk(folder: Path, depth: int) -> Iterator[tuple[Path, os.stat_result]]:
    """Follows links. Leaves out hidden names: version control, download state and our own marks."""
    if depth > _DEEPEST:
        raise ArtifactError(
            f"{folder}: over {_DEEPEST} folders deep. Remove the link that leads in a circle."
        )
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_symlink() and not path.exists():
            raise ArtifactError(
                f"{path}: a link to {os.readlink(path)}, which is missing. Restore it, or remove the link."
            )
        yield path, path.stat()
        if path.is_dir():
            yield from _walk(path, depth + 1)
