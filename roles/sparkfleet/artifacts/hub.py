"""A model on the Hugging Face Hub, at one commit. Rank 0 does all the talking to the Hub."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from gevent.lock import Semaphore

from sparkfleet import console
from sparkfleet.artifacts import hub_client
from sparkfleet.artifacts.origin import Origin, note_path
from sparkfleet.artifacts.pinning import Pinning
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release.plan import Item
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.site.settings.model import HUB
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node import records
from sparkfleet_runtime.node.artifacts import hub, origins
from sparkfleet_runtime.node.artifacts.hub_process import Repository
from sparkfleet_runtime.node.artifacts.manifest import Files, digests, identify, size_of
from sparkfleet_runtime.node.artifacts.pool import Receipt
from sparkfleet_runtime.node.artifacts.preview import preview

_ENDPOINT = "https://huggingface.co"
_MOST_DOWNLOADS = 4
_FILES_PER_DOWNLOAD = 25  # Starting the client takes about as long as so many small files.


class HubRevision(Origin):
    is_download = True

    def __init__(
        self, cluster: Cluster, setting: str, source: str, revision: str | None, update: bool
    ) -> None:
        self._cluster = cluster
        self.entry = self._node = cluster.nodes[0]
        self.short_name = source.removeprefix(HUB)
        self._providing = Semaphore()
        with _blaming(source):
            self._pinning = Pinning(cluster, setting, source, revision, update, self._resolve_revision)
        self.name = f"{source}@{self._pinning.commit}"
        include = list(self._node.settings.model_include)
        # Other patterns make another artifact of the same commit.
        self._key = " ".join([self.name, *include])
        self._known = next(filter(None, map(self._recall, cluster.nodes)), None)
        if self._known:
            self._learn(self._known)
            return
        with _blaming(self.name):
            found = self._node.call(preview, self._connect(), self.folders(self._node), include)
        self.files, self.summary = found["files"], found["summary"]
        self.left_out, self.warnings = found["left_out"], found["warnings"]

    def identify(self) -> str | None:
        return identify(self.files) if self._known else None

    def plan(self) -> Iterable[Item]:
        return self._pinning.plan()

    def resolve(self) -> None:
        plain = [path for digest, path in self.paths().items() if digest.startswith(hub.GIT)]
        if not plain:
            return
        repository = self._connect()
        streams = min(_MOST_DOWNLOADS, 1 + len(plain) // _FILES_PER_DOWNLOAD)
        found: dict[str, str] = {}

        def download(first: int) -> None:
            share = {path: self.files[path] for path in plain[first::streams]}
            found.update(self._node.call(hub.download_plain, repository, share))

        each(range(streams), download)
        resolved: Files = {}
        for path, digest in digests(self.files).items():
            resolved[path] = [size_of(self.files, path), found.get(digest, digest)]
        self.files = resolved

    def fetch(self, sizes: dict[str, int]) -> Receipt:
        paths = self.paths()
        return self._node.call(hub.download, self._connect(), {key: paths[key] for key in sizes}, sizes)

    def accept(self, nodes: Sequence[Node]) -> None:
        known = self._known or nodes[0].call(origins.examine, self.files)
        for warning in known["warnings"]:
            if warning not in self.warnings:
                console.say(f"    {self.name}: {warning}")
        self._learn(known)
        each(nodes, lambda node: node.call(origins.remember, self._key, known))
        # The model then stays where it is if its commit is taken out of the inventory.
        self._pinning.keep(nodes)

    def _resolve_revision(self, revision: str) -> str:
        return self._node.call(hub.resolve, self._connect(revision))

    def _connect(self, revision: str | None = None) -> Repository:
        """Makes sure that the agent has the client: a reboot since the plan was made starts a new agent."""
        with self._providing:
            hub_client.provide(self._node, self._cluster.stack)
        settings = self._cluster.settings
        return Repository(
            endpoint=(settings.hub_endpoint or _ENDPOINT).rstrip("/"),
            name=self.short_name,
            revision=revision or self._pinning.commit,
            token=settings.hub_token.get_secret_value() if settings.hub_token else None,
        )

    def _recall(self, node: Node) -> origins.Origin | None:
        known = node.call(origins.recall, self._key)
        if not known or "summary" in known:
            return known
        # A note from before plain models. The node's copy can tell the rest, and the Hub is not needed.
        renewed = origins.read(note_path(self.name))
        if renewed and renewed["files"] == known["files"]:
            return renewed
        try:
            renewed = node.call(origins.examine, known["files"])
        except SparkfleetError:
            return None
        with suppress(OSError):
            records.write(note_path(self.name), renewed, compact=True)
        return renewed

    def _learn(self, known: origins.Origin) -> None:
        self._known = known
        self.files, self.summary, self.warnings = known["files"], known["summary"], known["warnings"]


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except SparkfleetError as error:
        raise InputError(f"the artifact {name} cannot be used:\n    {error}") from None
