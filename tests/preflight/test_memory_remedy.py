"""A refusal for memory names flags, and the next plan takes them."""

import pytest

from sparkfleet import artifacts, preflight
from sparkfleet.artifacts.choice import Choice
from sparkfleet.cluster.values import Network, StagedArtifact, StagedRelease
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.system import gpu
from tests.models.planning import GIB, SPARK, Sized, write_sized

# A token takes 256 KiB of cache on each of two ranks.
SHAPE = {
    "num_hidden_layers": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_size": 4096,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """A pair, whose ranks hold 30 GiB of weights each. `free` has the GiB that each host has free."""
    monkeypatch.setattr("sparkfleet.artifacts.origin.cache_dir", lambda name: tmp_path)
    model = write_sized(tmp_path / "model", 60, **SHAPE)

    def make(free, engine_args):
        def answer(node, function, *args):
            if function is gpu.usage:
                return gpu.Usage(total=SPARK, available=free[node.rank] * GIB, ours=0, others=[])
            return function(Layout(tmp_path / "node"), *args)

        made = Sized(answer, 2, model=str(model), engine_args=engine_args)
        addresses = {node.name: node.facts["ssh_address"] for node in made.cluster.nodes}
        made.run.items += [StagedRelease(made.cluster, "release"), Network(made.cluster, addresses, {})]
        for node in made.cluster.nodes:
            node.facts |= {"memory_total": SPARK, "disk_free": 1 << 50, "login_home": str(tmp_path)}
        made.of(artifacts.model)
        # In place of the sync, which would hash all those bytes.
        made.run.items += made.run.find(Choice, made.cluster).problems
        made.run.items.append(StagedArtifact(made.cluster, lambda: None))
        return made.of(preflight.capacity)

    return make


@pytest.mark.parametrize(
    ("free", "own", "flags"),
    [
        ((117, 76), "", "--gpu-memory-utilization 0.55"),
        ((76, 52), "", "--gpu-memory-utilization 0.36"),
        (
            (117, 60),
            "--kv-cache-memory-bytes 48G",
            "--gpu-memory-utilization 0.42 --kv-cache-memory-bytes 17G",
        ),
        ((117, 60), "--max-model-len 131072", "--gpu-memory-utilization 0.42 --max-model-len 32768"),
    ],
)
def test_the_flags_that_are_named_fit_on_every_host(plan, free, own, flags):
    refused = plan(free, own)
    assert refused.checks == {"memory"}
    assert {line.split("`")[1] for line in refused.problems.splitlines()} == {flags}
    assert "reboot" not in refused.problems
    assert plan(free, f"{own} {flags}").problems == ""


def test_none_are_named_where_the_weights_alone_are_too_much(plan):
    problems = plan((117, 36), "").problems
    assert "Stop what holds the rest, or else choose a smaller artifact" in problems
    assert "`" not in problems
