"""Where an artifact comes from: a folder on the controller, a folder on a node, or the Hub."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from sparkfleet.artifacts.upload import Uploader
from sparkfleet.release.agent import Node, blocking, each
from sparkfleet.release.cache import cache_dir
from sparkfleet.release.plan import Cluster
from sparkfleet.site.settings.model import HUB
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node.files import write
from sparkfleet_runtime.node.transfer import hub, origins
from sparkfleet_runtime.node.transfer.manifest import Files, identify, read_versioned
from sparkfleet_runtime.node.transfer.pool import Receipt
from sparkfleet_runtime.node.transfer.survey import Survey, survey, survey_on_node

_ENDPOINT = "https://huggingface.co"
_MOST_PROBLEMS = 20
_DOWNLOADS = 4


class Origin(ABC):
    """Making one checks the artifact, as far as that writes nothing on a node."""

    name: str
    files: Files
    entry: Node | None = None  # fetches what no node has
    rank_bytes: int | None = None
    warnings: Sequence[str] = ()

    def identify(self) -> str | None:
        return identify(self.files)

    def folders(self, node: Node) -> list[str]:
        """Where the node may already have some of the files."""
        return [_on(node, folder) for folder in node.settings.model_copies]

    def paths(self) -> dict[str, str]:
        return {digest: path for path, (_, digest) in self.files.items()}

    @abstractmethod
    def fetch(self, sizes: dict[str, int]) -> Receipt:
        """Brings these files to `entry`."""

    def resolve(self) -> None:  # noqa: B027
        """Makes every hash in `files` known."""

    def accept(self, nodes: Sequence[Node]) -> None:  # noqa: B027
        """The last word before these nodes mark the artifact complete."""


class _Folder(Origin):
    def _check(self, look: Callable[[Survey | None], Survey]) -> None:
        note = cache_dir("artifacts") / f"{hashlib.sha256(os.fsencode(self.name)).hexdigest()[:16]}.json"
        earlier = read_versioned(note)
        found = look(earlier)
        if problems := found["problems"]:
            more = len(problems) - _MOST_PROBLEMS
            rest = [f"and {more:,} more, which `sparkfleet artifact check` lists."] if more > 0 else []
            lines = [f"the artifact {self.name} cannot be used:", *problems[:_MOST_PROBLEMS], *rest]
            raise InputError("\n    ".join(lines))
        if found != earlier:
            with suppress(OSError):
                write(note, json.dumps(found))
        self.files, self.rank_bytes, self.warnings = found["files"], found["rank_bytes"], found["warnings"]


class ControllerFolder(_Folder):
    def __init__(self, folder: str, entry: Node) -> None:
        self.name, self.entry = os.path.abspath(os.path.expanduser(folder)), entry
        self._uploader = Uploader(entry)
        self._check(lambda earlier: blocking(lambda: survey(self.name, earlier)))

    def folders(self, node: Node) -> list[str]:
        # The controller may be one of the nodes.
        return [*super().folders(node), self.name]

    def fetch(self, sizes: dict[str, int]) -> Receipt:
        paths = self.paths()
        return self._uploader.send({digest: Path(self.name, paths[digest]) for digest in sizes}, sizes)


class NodeFolder(_Folder):
    def __init__(self, folder: str, holder: Node) -> None:
        self._folder = folder
        self.name = f"{holder.name}:{_on(holder, folder)}"
        self._check(lambda earlier: holder.call(survey_on_node, _on(holder, folder), earlier))

    def folders(self, node: Node) -> list[str]:
        return [_on(node, self._folder), *super().folders(node)]

    def fetch(self, sizes: dict[str, int]) -> Receipt:
        raise SparkfleetError(f"{self.name} is inside the cluster: there is nothing to fetch.")


class HubRevision(Origin):
    def __init__(self, repository: hub.Repository, nodes: Sequence[Node]) -> None:
        self.name = f"{HUB}{repository['name']}@{repository['revision']}"
        self._repository = repository
        self.entry = self._node = nodes[0]
        self._known = next(filter(None, (node.call(origins.recall, self.name) for node in nodes)), None)
        if self._known:
            self._learn(self._known)
        else:
            self.files = self._node.call(hub.list_files, repository, self.folders(self._node))

    def identify(self) -> str | None:
        return identify(self.files) if self._known else None

    def resolve(self) -> None:
        files, paths = dict(self.files), self.paths()
        plain = [digest for digest in paths if digest.startswith(hub.GIT)]
        found: dict[str, str] = {}

        def download(first: int) -> None:
            for key in plain[first::_DOWNLOADS]:
                size = files[paths[key]][0]
                found[key] = self._node.call(hub.download_plain, self._repository, paths[key], size, key)

        each(range(_DOWNLOADS), download)
        self.files = {path: (size, found.get(digest, digest)) for path, (size, digest) in files.items()}
        if not self._known:
            self._node.call(origins.check_config, self.files, self.folders(self._node))

    def fetch(self, sizes: dict[str, int]) -> Receipt:
        paths = self.paths()
        return self._node.call(hub.download, self._repository, {key: paths[key] for key in sizes}, sizes)

    def accept(self, nodes: Sequence[Node]) -> None:
        self._learn(self._known or nodes[0].call(origins.examine, self.files))
        each(nodes, lambda node: node.call(origins.remember, self.name, self._known))

    def _learn(self, known: origins.Origin) -> None:
        self._known = known
        self.files, self.rank_bytes, self.warnings = known["files"], known["rank_bytes"], known["warnings"]


def open_origin(cluster: Cluster) -> Origin:
    settings = cluster.settings
    if not settings.model:
        raise InputError(
            f"cluster {cluster.name} has no model. Set sparkfleet_model to a folder, HOST:/path or hf://ORG/NAME."
        )
    if settings.model.startswith(HUB):
        repository = hub.Repository(
            endpoint=(settings.hub_endpoint or _ENDPOINT).rstrip("/"),
            name=settings.model.removeprefix(HUB),
            revision=settings.model_revision or "",
            token=settings.hub_token.get_secret_value() if settings.hub_token else None,
        )
        return HubRevision(repository, cluster.nodes)
    host, _, folder = settings.model.partition(":")
    for node in cluster.nodes:
        if node.name == host and folder:
            return NodeFolder(folder, node)
    if host in cluster.members and folder:
        raise InputError(f"sparkfleet_model is on {host}, which this run leaves out. Add it to --limit.")
    if "/" not in host and folder.startswith(("/", "~")):
        raise InputError(
            f"sparkfleet_model is on {host}, which is not in cluster {cluster.name}. "
            f"Name one of {', '.join(cluster.members)}."
        )
    return ControllerFolder(settings.model, cluster.nodes[0])


def _on(node: Node, folder: str) -> str:
    """As for scp, a path that is not absolute starts in the login user's home."""
    return str(Path(node.facts["login_home"], folder.removeprefix("~/")))
