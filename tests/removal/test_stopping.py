"""Which hosts of a --limit may be removed, on nodes that answer from data."""

from types import SimpleNamespace

import pytest

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release.plan import Problem, Run
from sparkfleet.removal import stopping
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.removal import services
from tests.spark.planning import Described

# Two pairs that were set up by the same guide have the same addresses.
ADDRESSES = ["192.168.100.10", "192.168.100.11"]


def answer(node, function, *args):
    return True if function is services.reaches_any else [ADDRESSES[node.rank % 2]]


def observe(cluster):
    surveys = {}
    for node in cluster.nodes:
        launch = {"token": f"pair-{node.rank // 2}", "addresses": ADDRESSES, "watch_port": 1}
        surveys[node] = {"state": state.empty() | {"current": launch}, "watch": launch, "running": True}
    return SimpleNamespace(cluster=cluster, surveys=surveys)


@pytest.mark.parametrize(
    ("selected", "refused"),
    [
        ([[0, 1], [2, 3]], []),
        ([[0, 1], [3]], ["spark-4"]),
        ([[0], [3]], ["spark-1", "spark-4"]),
        ([[0], [1]], []),
    ],
)
def test_a_host_that_serves_goes_only_together_with_its_own_peers(monkeypatch, selected, refused):
    """Each list is what the run has of one of the inventory's clusters."""
    monkeypatch.setattr(stopping, "Observed", observe)
    nodes = [Described(rank, Settings(), answer) for rank in range(4)]
    clusters = [Cluster(str(ranks), None, {}, [nodes[rank] for rank in ranks]) for ranks in selected]
    items = stopping.plan(Run(clusters, dry=True), {})
    assert [item.node.name for item in items if isinstance(item, Problem)] == refused
