"""Where an artifact comes from: a folder on the controller or on a node. `hub.py` has the third kind."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from sparkfleet import console
from sparkfleet.models.description import folder_name
from sparkfleet.packages.cache import cache_dir
from sparkfleet.release.plan import Item
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import blocking
from sparkfleet.remote.upload import Uploader
from sparkfleet_runtime.artifact.downloads import snapshot_in
from sparkfleet_runtime.artifact.summary import Summary
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import records
from sparkfleet_runtime.node.artifacts import survey
from sparkfleet_runtime.node.artifacts.manifest import (
    Files,
    digests,
    identify,
    read_versioned,
)
from sparkfleet_runtime.node.artifacts.pool import Receipt
from sparkfleet_runtime.node.artifacts.survey import SourceListing

_MOST_PROBLEMS = 20


class Origin(ABC):
    """Making one checks the artifact, as far as that writes nothing on a node."""

    name: str
    short_name: str
    summary: Summary
    files: Files  # whole only after `hash`
    entry: Node | None = None  # fetches what no node has
    is_download = False  # whether `entry` fetches from the internet
    warnings: Sequence[str] = ()
    left_out: Sequence[str] = ()  # what the source holds besides the model

    @abstractmethod
    def identify(self) -> str | None:
        """None until every hash is known."""

    def hash(self) -> None:  # noqa: B027
        """Hashes what it can without writing on a node. That may take minutes."""

    def plan(self) -> Iterable[Item]:
        """What comes before its files are copied."""
        return ()

    def folders(self, node: Node) -> list[str]:
        """Where the node may already have some of the files."""
        return copies_on(node)

    def paths(self) -> dict[str, str]:
        return {digest: path for path, digest in digests(self.files).items()}

    @abstractmethod
    def fetch(self, sizes: dict[str, int]) -> Receipt:
        """Brings these files to `entry`."""

    def resolve(self) -> None:  # noqa: B027
        """Makes every hash in `files` known."""

    def accept(self, nodes: Sequence[Node]) -> None:  # noqa: B027
        """The last word before these nodes mark the artifact complete."""


class _Folder(Origin):
    def __init__(self, name: str, folder: str, include: list[str]) -> None:
        self.name = name
        self._include = include
        self.short_name = folder_name(folder)
        self._noted = read_versioned(note_path(name))
        self._take(self._look(self._noted))

    def identify(self) -> str | None:
        return None if self._survey["unhashed"] else identify(self.files)

    def hash(self) -> None:
        if self._survey["unhashed"]:
            self._take(self._complete(self._survey))

    @abstractmethod
    def _look(self, earlier: SourceListing | None) -> SourceListing: ...

    @abstractmethod
    def _complete(self, found: SourceListing) -> SourceListing: ...

    def _take(self, found: SourceListing) -> None:
        problems, summary = found["problems"], found["summary"]
        # Hashes are kept even if one is wrong, so that a repaired folder is not read all over again.
        # An older sparkfleet that shares the cache would take a note with hashes left out for whole.
        if summary and found != self._noted and not found["unhashed"]:
            with suppress(OSError):
                records.write(note_path(self.name), found, compact=True)
        if problems or not summary:
            more = len(problems) - _MOST_PROBLEMS
            rest = [f"and {more:,} more, which `sparkfleet artifact check --deep` lists."] if more > 0 else []
            lines = [f"the artifact {self.name} cannot be used:", *problems[:_MOST_PROBLEMS], *rest]
            raise InputError("\n    ".join(lines))
        self._survey = found
        self.files, self.summary, self.warnings = found["files"], summary, found["warnings"]
        self.left_out = found["left_out"]


class ControllerFolder(_Folder):
    def __init__(self, folder: str, revision: str | None, entry: Node) -> None:
        self.entry = entry
        self._uploader = Uploader(entry)
        path = str(snapshot_in(Path(folder), revision))
        super().__init__(path, path, list(entry.settings.model_include))

    def folders(self, node: Node) -> list[str]:
        # The controller may be one of the nodes.
        return [*super().folders(node), self.name]

    def fetch(self, sizes: dict[str, int]) -> Receipt:
        paths = self.paths()
        return self._uploader.send({digest: Path(self.name, paths[digest]) for digest in sizes}, sizes)

    def _look(self, earlier: SourceListing | None) -> SourceListing:
        return blocking(lambda: survey.look(self.name, earlier, self._include))

    def _complete(self, found: SourceListing) -> SourceListing:
        tally = survey.to_hash(found)
        with console.gauge("Hashing the model", tally.text):
            return blocking(lambda: survey.complete(self.name, found, tally))


class NodeFolder(_Folder):
    def __init__(self, folder: str, revision: str | None, holder: Node) -> None:
        self._folder = folder
        self._holder = holder
        self._path = holder.call(survey.locate_on_node, _on(holder, folder), revision)
        super().__init__(f"{holder.name}:{self._path}", self._path, list(holder.settings.model_include))

    def folders(self, node: Node) -> list[str]:
        return [_on(node, self._folder), *super().folders(node)]

    def fetch(self, sizes: dict[str, int]) -> Receipt:
        raise SparkfleetError(f"{self.name} is inside the cluster: there is nothing to fetch.")

    def _look(self, earlier: SourceListing | None) -> SourceListing:
        return self._holder.call(survey.look_on_node, self._path, earlier, self._include)

    def _complete(self, found: SourceListing) -> SourceListing:
        return self._holder.call(survey.complete_on_node, self._path, found)


def copies_on(node: Node) -> list[str]:
    return [_on(node, folder) for folder in node.settings.model_copies]


def note_path(name: str) -> Path:
    """Where the controller keeps what it found out about an origin."""
    return cache_dir("artifacts") / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.json"


def _on(node: Node, folder: str) -> str:
    """As for scp, a path that is not absolute starts in the login user's home."""
    return str(Path(node.facts["login_home"], folder.removeprefix("~/")))
