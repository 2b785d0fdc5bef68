"""Making a stored launch's release and artifacts what their names say, with no download or build."""

from collections.abc import Iterator
from dataclasses import replace

from sparkfleet.artifacts import mending
from sparkfleet.builds import repair
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.plan import Item, Note, Problem, Run
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.builds import releases
from sparkfleet_runtime.node.state import Launch

_REMEDY = "Pin that version again and run deploys/upgrade.py, which builds it anew."


def of_launch(run: Run, cluster: Cluster, launch: Launch) -> Iterator[Item]:
    yield from _of_release(cluster, launch["release"])
    yield from mending.mend(run, cluster, state.artifacts(launch), launch["addresses"])


def of_fallback(run: Run, seen: Observed, current: Launch, new: Launch) -> Iterator[Item]:
    """A failed switch goes back to what serves now. The earlier roles have seen to what both use."""
    # A node that joins has no part in that.
    cluster = replace(seen.cluster, nodes=list(filter(None, seen.placement(current).values())))
    items: list[Item] = []
    if current["release"] != new["release"]:
        items += _of_release(cluster, current["release"])
    artifacts = [id for id in state.artifacts(current) if id not in state.artifacts(new)]
    items += mending.mend(run, cluster, artifacts, current["addresses"])
    for item in items:
        if isinstance(item, Problem):
            # Refusing would hold the cluster on the very files that are damaged.
            cause = item.message.partition(". ")[0]
            yield Note(f"If the switch fails, what serves now cannot start again: {cause}")
        else:
            yield item


def _of_release(cluster: Cluster, id: str) -> Iterator[Item]:
    conditions = each(cluster.nodes, lambda node: node.call(releases.inspect, id))
    for node, condition in zip(cluster.nodes, conditions, strict=True):
        if not condition["complete"]:
            yield Problem(node, None, f"{node.layout.release(id)} is gone. {_REMEDY}")
        elif not (drift := condition["drift"]):
            continue
        elif change := repair.from_peers(node, id, drift, cluster.nodes):
            yield change
        else:
            cause = f"no node has a good copy of {repair.named(drift)} of release {id}"
            yield Problem(node, None, f"{cause}. {_REMEDY}")
