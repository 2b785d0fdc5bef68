"""Where an artifact comes from: a folder on the controller, a folder on a node, or the Hub."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sparkfleet.artifacts.upload import Uploader
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.models.description import folder_name
from sparkfleet.packages.cache import cache_dir
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import blocking, each
from sparkfleet.site.settings.model import HUB
from sparkfleet_runtime.artifact.downloads import snapshot_in
from sparkfleet_runtime.artifact.summary import Summary
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import records
from sparkfleet_runtime.node.artifacts import hub, origins, survey
from sparkfleet_runtime.node.artifacts.manifest import (
    Files,
    digests,
    identify,
    read_versioned,
    size_of,
)
from sparkfleet_runtime.node.artifacts.pool import Receipt
from sparkfleet_runtime.node.artifacts.preview import preview
from sparkfleet_runtime.node.artifacts.survey import SourceListing

_ENDPOINT = "https://huggingface.co"
_MOST_PROBLEMS = 20
_DOWNLOADS = 4
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Origin(ABC):
    """Making one checks the artifact, as far as that writes nothing on a node."""

    name: str
    short_name: str
    summary: Summary
    files: Files  # whole only after `hash`
    entry: Node | None = None  # fetches what no node has
    warnings: Sequence[str] = ()
    left_out: Sequence[str] = ()  # what the source holds besides the model

    @abstractmethod
    def identify(self) -> str | None:
        """None until every hash is known."""

    def hash(self) -> None:  # noqa: B027
        """Hashes what it can without writing on a node. That may take minutes."""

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
        self._noted = read_versioned(_note(name))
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
                records.write(_note(self.name), found, compact=True)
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
        return blocking(lambda: survey.complete(self.name, found))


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


class HubRevision(Origin):
    def __init__(self, repository: hub.Repository, nodes: Sequence[Node]) -> None:
        self.name = f"{HUB}{repository['name']}@{repository['revision']}"
        self._repository = repository
        self.entry = self._node = nodes[0]
        self.short_name = repository["name"]
        include = list(self._node.settings.model_include)
        # Other patterns make another artifact of the same commit.
        self._key = " ".join([self.name, *include])
        self._known = next(filter(None, map(self._recall, nodes)), None)
        if self._known:
            self._learn(self._known)
            return
        try:
            found = self._node.call(preview, repository, self.folders(self._node), include)
        except SparkfleetError as error:
            raise InputError(f"the artifact {self.name} cannot be used:\n    {error}") from None
        self.files, self.summary = found["files"], found["summary"]
        self.left_out = found["left_out"]

    def identify(self) -> str | None:
        return identify(self.files) if self._known else None

    def resolve(self) -> None:
        paths = self.paths()
        plain = [digest for digest in paths if digest.startswith(hub.GIT)]
        found: dict[str, str] = {}

        def download(first: int) -> None:
            for key in plain[first::_DOWNLOADS]:
                size = size_of(self.files, paths[key])
                found[key] = self._node.call(hub.download_plain, self._repository, paths[key], size, key)

        each(range(_DOWNLOADS), download)
        resolved: Files = {}
        for path, digest in digests(self.files).items():
            resolved[path] = [size_of(self.files, path), found.get(digest, digest)]
        self.files = resolved

    def fetch(self, sizes: dict[str, int]) -> Receipt:
        paths = self.paths()
        return self._node.call(hub.download, self._repository, {key: paths[key] for key in sizes}, sizes)

    def accept(self, nodes: Sequence[Node]) -> None:
        known = self._known or nodes[0].call(origins.examine, self.files)
        self._learn(known)
        each(nodes, lambda node: node.call(origins.remember, self._key, known))

    def _recall(self, node: Node) -> origins.Origin | None:
        known = node.call(origins.recall, self._key)
        if not known or "summary" in known:
            return known
        # A note from before plain models. The node's copy can tell the rest, and the Hub is not needed.
        renewed = origins.read(_note(self.name))
        if renewed and renewed["files"] == known["files"]:
            return renewed
        try:
            renewed = node.call(origins.examine, known["files"])
        except SparkfleetError:
            return None
        with suppress(OSError):
            records.write(_note(self.name), renewed, compact=True)
        return renewed

    def _learn(self, known: origins.Origin) -> None:
        self._known = known
        self.files, self.summary, self.warnings = known["files"], known["summary"], known["warnings"]


def open_origin(cluster: Cluster, setting: str, source: str, revision: str | None) -> Origin:
    """`source` is the value of `setting`."""
    settings = cluster.settings
    if source.startswith(HUB):
        repository = hub.Repository(
            endpoint=(settings.hub_endpoint or _ENDPOINT).rstrip("/"),
            name=source.removeprefix(HUB),
            revision=revision or "",
            token=settings.hub_token.get_secret_value() if settings.hub_token else None,
        )
        return HubRevision(repository, cluster.nodes)
    host, _, folder = source.partition(":")
    for node in cluster.nodes:
        if node.name == host and folder:
            return NodeFolder(folder, revision, node)
    if host in cluster.members and folder:
        raise InputError(f"{setting} is on {host}, which this run leaves out. Add it to --limit.")
    if "/" not in host and folder.startswith(("/", "~")):
        raise InputError(
            f"{setting} is on {host}, which is not in cluster {cluster.name}. "
            f"Name one of {', '.join(cluster.members)}. If {host} has left the cluster, name the copy on a "
            f"host that stays, as HOST:{settings.root}/artifacts/ID."
        )
    path = os.path.abspath(os.path.expanduser(source))
    if not os.path.isdir(path):
        raise InputError(
            f"{setting} names {path}: no such folder on this machine. {_advice(setting, source)}"
        )
    try:
        return ControllerFolder(path, revision, cluster.nodes[0])
    except OSError as error:
        raise InputError(f"{setting}: {error.filename} cannot be read ({error.strerror}).") from None


def _advice(setting: str, source: str) -> str:
    if _REPOSITORY.fullmatch(source):
        return f"For a model on the Hub, write {HUB}{source}, and its commit in {setting}_revision."
    return f"Set it to the model's folder, to HOST:/path on one of the nodes, or to {HUB}ORG/NAME."


def copies_on(node: Node) -> list[str]:
    return [_on(node, folder) for folder in node.settings.model_copies]


def _note(name: str) -> Path:
    """Where the controller keeps what it found out about an origin."""
    return cache_dir("artifacts") / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.json"


def _on(node: Node, folder: str) -> str:
    """As for scp, a path that is not absolute starts in the login user's home."""
    return str(Path(node.facts["login_home"], folder.removeprefix("~/")))
