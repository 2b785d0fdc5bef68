"""Getting a build's inputs to the nodes, and its results from one node to the others."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from gevent.lock import Semaphore

from sparkfleet import console
from sparkfleet.packages import trees
from sparkfleet.packages.archives import origin_of
from sparkfleet.packages.index import UV, Platform, wheel
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import blocking, each
from sparkfleet_runtime.node.builds import store, supplies, tools
from sparkfleet_runtime.node.builds.job import Order
from sparkfleet_runtime.node.builds.releases import BuildResources
from sparkfleet_runtime.node.files import sha256
from sparkfleet_runtime.node.gauge import Tally


class Supply:
    """Knows what each surveyed node's store holds, and sends only what is missing."""

    def __init__(self) -> None:
        self.surveys: dict[Node, BuildResources] = {}
        self.makers: dict[str, Node] = {}  # by key, the node that the plan has compile it
        self.turn = Semaphore()  # one build at a time, since a later one may count on its results

    def holders(self, key: str) -> list[Node]:
        return [node for node, survey in self.surveys.items() if key in survey["stored"]]

    def note(self, node: Node, key: str) -> None:
        self.surveys[node]["stored"].append(key)

    def send_file(self, nodes: Sequence[Node], key: str, file: Path, digest: str | None = None) -> None:
        if not (needy := self._without(nodes, key)):
            return
        expected = digest or blocking(lambda: sha256(file))

        def send(node: Node) -> None:
            target = Path(node.call(store.expect, key), file.name)
            tally = Tally(file.stat().st_size)
            doing = f"[{node.name}] Sending {file.name}"
            with console.gauge(doing, lambda: tally.at(node.call(supplies.size_so_far, str(target)))):
                node.put(file, target)
            node.call(store.accept, key, expected)
            self.note(node, key)

        each(needy, send)

    def send_tree(self, nodes: Sequence[Node], key: str, tree: Path) -> None:
        if self._without(nodes, key):
            with tempfile.TemporaryDirectory(prefix="sparkfleet-") as scratch:
                archive = Path(scratch, "tree.tar.gz")
                blocking(lambda: trees.pack(tree, archive))
                self.send_file(nodes, key, archive)

    def share(self, nodes: Sequence[Node], key: str) -> None:
        """Copies a stored file through the controller, so that nodes need no logins to each other."""
        if self._without(nodes, key):
            holder = self.holders(key)[0]
            held = holder.call(store.describe, key)
            with tempfile.TemporaryDirectory(prefix="sparkfleet-") as scratch:
                copy = Path(scratch, Path(held["path"]).name)
                tally = Tally(holder.call(supplies.size_so_far, held["path"]))
                doing = f"[{holder.name}] Fetching {copy.name} for the others"
                with console.gauge(doing, lambda: tally.at(copy.stat().st_size)):
                    holder.get(Path(held["path"]), copy)
                self.send_file(nodes, key, copy, held["sha256"])

    def install_uv(self, node: Node, order: Order, platform: Platform, key: str | None) -> None:
        """Takes uv from the store under `key`, else from the node's wheelhouse, else from the controller."""
        survey = self.surveys[node]
        if survey["has_uv"]:
            return
        origin = origin_of(node.settings)
        if key:
            path = node.call(store.describe, key)["path"]
        elif near := platform.best(UV, map(Path, survey["wheelhouse"] or ())):
            path = str(Path(str(origin.wheelhouse), near))
        else:
            self.send_file([node], "uv-wheel-" + UV.version, wheel(UV, platform, origin))
            path = node.call(store.describe, "uv-wheel-" + UV.version)["path"]
        node.call(tools.install_uv, order, path, list(UV.hashes))
        survey["has_uv"] = True

    def _without(self, nodes: Sequence[Node], key: str) -> list[Node]:
        return [node for node in nodes if node not in self.holders(key)]
