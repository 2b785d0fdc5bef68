"""Which commit a model on the Hub stands for. The Hub is asked once, and every node keeps the answer."""

from collections.abc import Callable, Iterator, Sequence

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release.plan import Change, Item, Note
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.artifact.downloads import COMMIT
from sparkfleet_runtime.node.artifacts import pins
from sparkfleet_runtime.node.artifacts.manifest import VERSION
from sparkfleet_runtime.node.artifacts.pins import Pin

_DEFAULT_BRANCH = "main"


class Pinning:
    """For `source`, which is the value of `setting`. `resolve` asks the Hub for a revision's commit."""

    def __init__(
        self,
        cluster: Cluster,
        setting: str,
        source: str,
        revision: str | None,
        update: bool,
        resolve: Callable[[str], str],
    ) -> None:
        self._setting = setting
        self._source = source
        # A model and its drafter may be two branches of one repository.
        self._key = f"{setting} {source}"
        # A profile's revision has a pin of its own, so that switching back finds the commit that was left.
        if cluster.profile and f"{setting}_revision" in cluster.profile.values:
            self._key += f" {revision}"
        self._revision = revision or _DEFAULT_BRANCH
        self._is_commit = bool(COMMIT.fullmatch(self._revision))
        recalled = each(cluster.nodes, lambda node: node.call(pins.recall, self._key))
        self._held = dict(zip(cluster.nodes, recalled, strict=True))
        found = [pin for pin in recalled if pin]
        self._former = _latest(found, cluster.name)

        if self._is_commit:
            self.commit = self._revision
        elif self._former and not update and _still_holds(self._former, revision):
            self._revision = self._former["revision"]
            self.commit = self._former["commit"]
        else:
            self.commit = resolve(self._revision)
        serial = self._former["serial"] if self._former else 0
        self._pin = Pin(
            version=VERSION, revision=self._revision, commit=self.commit, cluster=cluster.name, serial=serial
        )
        if self._pin != self._former:
            self._pin["serial"] += 1

    def plan(self) -> Iterator[Item]:
        """It comes before the download, so that one that is interrupted resumes at the same commit."""
        behind = [node for node, pin in self._held.items() if pin != self._pin]
        if not self._is_commit:
            yield Note(
                f"{self._source} stays at commit {self.commit}. To take its newest, "
                f"deploy once with --data {self._setting}_update=true.",
                routine=not behind,
            )
        elif not self._former:
            return  # The inventory holds the commit, so this is no reason for a change.
        if not behind:
            return
        summary = f"keep {self._source} at commit {self.commit}"
        if self._former and self._former["commit"] != self.commit:
            summary = f"move {self._source} from commit {self._former['commit']} to {self.commit}"
        yield Change(behind, summary, lambda: self.keep(behind))

    def keep(self, nodes: Sequence[Node]) -> None:
        each(nodes, lambda node: node.call(pins.keep, self._key, self._pin))


def _latest(found: list[Pin], cluster: str) -> Pin | None:
    """Serials count within one cluster. Another's pin still counts alone, since a cluster may be renamed."""
    return max(
        found, key=lambda pin: (pin["cluster"] == cluster, pin["serial"], found.count(pin)), default=None
    )


def _still_holds(pin: Pin, revision: str | None) -> bool:
    """Naming another branch or tag moves a model. Taking its commit out of the inventory does not."""
    if revision is None:
        return pin["revision"] in (_DEFAULT_BRANCH, pin["commit"])
    return pin["revision"] == revision
