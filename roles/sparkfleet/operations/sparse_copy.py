"""A script's copy of a host's tree, which holds only the packages that the script reads.

Every other file is a placeholder. Its access time shows whether the script has read it, and then the result
does not count: the file's package is fetched, and the script runs again.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from gevent.lock import Semaphore

from sparkfleet.operations.errands import Errands
from sparkfleet.patches.tree.files import File
from sparkfleet.patches.tree.repository import top_folder
from sparkfleet.patches.tree.views import NOT_SOURCE
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node.trees import reading
from sparkfleet_runtime.node.trees.reading import Inventory

T = TypeVar("T")

LARGEST_COPY = 1 << 30
# Up to this size, one run on the whole tree is quicker than two on parts of it.
SMALL_TREE = 8 << 20
# A larger file is mostly a compiled library, and does not come along with its package.
_SMALL_FILE = 1 << 20
_BATCH = 16 << 20
# Whatever reads in more packages than this is searching, and has no use for their other files.
_MOST_PACKAGES = 4
# After so many runs, a script that still finds new packages gets that type of file from all of them.
_SPARING_RUNS = 6

# Hosts mostly hold the same files, and pyinfra plans twice. So a run fetches each content once.
_contents: dict[str, bytes] = {}
_fetching = Semaphore()
# The files that each patch has needed, by its origin.
_needs: dict[str, set[str]] = {}


class SparseCopy:
    def __init__(self, errands: Errands, root: str) -> None:
        self._errands = errands
        self._root = root
        self._inventory: Inventory | None = None
        self._needed: set[str] = set()
        self._witnesses = Path()
        self._watched: list[str] = []  # Each has a second link among the witnesses, named by its place here.

    def settle(self, origin: str, plan: Callable[[], T]) -> T:
        """Plans until no placeholder is read. `origin` is the patch's."""
        self._needed = _needs.setdefault(origin, set())
        runs = 0
        while True:
            runs += 1
            with TemporaryDirectory(prefix="sparkfleet-witnesses-") as folder:
                self._witnesses = Path(folder)
                self._watched = []
                try:
                    result = plan()
                except SparkfleetError:
                    if not self._take_in_missed(runs):
                        raise
                    continue
                if not self._take_in_missed(runs):
                    return result

    def lay_out(self, folder: Path) -> dict[str, File | None]:
        """Fills an empty folder, and returns the plain files that are there in full."""
        if self._inventory is None:
            self._inventory = self._errands.call(reading.inventory, self._root, sorted(NOT_SOURCE))
        files, links = self._inventory["files"], self._inventory["links"]
        whole = self._fetch(self._choose(files), files)
        for parent in {os.path.dirname(path) for path in (*files, *links)}:
            (folder / parent).mkdir(parents=True, exist_ok=True)
        for path, (_, mode) in files.items():
            target = os.path.join(folder, path)
            if path in whole:
                Path(target).write_bytes(whole[path].content)
            else:
                self._place_holder(target, path)
            os.chmod(target, mode)
        for path, leads_to in links.items():
            if leads_to:
                (folder / path).symlink_to(leads_to)
        return {path: file for path, file in whole.items() if path not in links}

    def _choose(self, files: dict[str, list[int]]) -> list[str]:
        is_small = sum(size for size, _ in files.values()) <= SMALL_TREE
        if is_small or not _shows_reads(self._witnesses):
            chosen = list(files)
            remedy = "Set TMPDIR to a folder on a file system that is not mounted with noatime."
        else:
            chosen = [path for path in files if path in self._needed or files[path][0] == 0]
            remedy = "Let it read fewer files, or make a diff of its change."
        if sum(files[path][0] for path in chosen) > LARGEST_COPY:
            raise InputError(
                f"The script would need more than {LARGEST_COPY >> 30} GiB of {self._root}. {remedy}"
            )
        return chosen

    def _fetch(self, paths: list[str], files: dict[str, list[int]]) -> dict[str, File]:
        digests = self._errands.call(reading.digests, self._root, paths)
        with _fetching:
            lacking = {digest: path for path, digest in digests.items() if digest not in _contents}
            for batch in _batches(list(lacking.values()), files):
                for path, content in self._errands.call(reading.contents, self._root, batch).items():
                    if hashlib.sha256(content).hexdigest() != digests[path]:
                        raise SparkfleetError(f"{self._root}/{path} was edited while it was read. Try again.")
                    _contents[digests[path]] = content
        return {path: File(_contents[digest], files[path][1]) for path, digest in digests.items()}

    def _place_holder(self, target: str, path: str) -> None:
        _make_unread(target)
        # The planner removes its copy when it is done, so the access time is read through this link.
        os.link(target, f"{self._witnesses}/{len(self._watched)}")
        self._watched.append(path)

    def _take_in_missed(self, runs: int) -> bool:
        """Whether a placeholder was read."""
        missed = {path for n, path in enumerate(self._watched) if _was_read(f"{self._witnesses}/{n}")}
        if not missed or self._inventory is None:
            return False
        packages = set(map(top_folder, missed))
        if len(packages) > _MOST_PACKAGES:
            packages = set()
        suffixes = set(map(_suffix, missed)) if runs >= _SPARING_RUNS else set()
        self._needed.update(missed)
        for path, (size, _) in self._inventory["files"].items():
            if size <= _SMALL_FILE and (top_folder(path) in packages or _suffix(path) in suffixes):
                self._needed.add(path)
        return True


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1]


def _make_unread(path: str) -> None:
    """It has one byte that takes no room, since a program need not read a file that is empty."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.ftruncate(descriptor, 1)
        os.utime(descriptor, (0, os.fstat(descriptor).st_mtime))
    finally:
        os.close(descriptor)


def _was_read(path: str) -> bool:
    return os.stat(path).st_atime_ns != 0


def _shows_reads(folder: Path) -> bool:
    probe = folder / "probe"
    _make_unread(str(probe))
    probe.read_bytes()
    return _was_read(str(probe))


def _batches(paths: list[str], files: dict[str, list[int]]) -> Iterator[list[str]]:
    batch = []
    size = 0
    for path in paths:
        batch.append(path)
        size += files[path][0]
        if size >= _BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
