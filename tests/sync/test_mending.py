"""The plan that repairs a held artifact. One folder of this machine stands for each node."""

from sparkfleet.artifacts.mending import mend
from sparkfleet_runtime.node.layout import Layout
from tests.artifact.plain import SHARDS, write_plain
from tests.spark.planning import Plan
from tests.sync.support import stage


def test_mending_is_refused_when_no_node_has_a_good_copy(tmp_path):
    layout = Layout(tmp_path / "node")
    planned = Plan(lambda node, function, *args: function(layout, *args))
    id = stage(layout, write_plain(tmp_path / "llama"))
    (layout.artifact(id) / SHARDS[0]).touch()
    assert list(mend(planned.run, planned.cluster, [id], [])) == []
    (layout.artifact(id) / SHARDS[0]).write_text("other weights")
    damaged, gone = mend(planned.run, planned.cluster, [id, "0" * 16], [])
    assert damaged.message.startswith(f"no node has a good copy of {SHARDS[0]}")
    assert "gone from every node" in gone.message
