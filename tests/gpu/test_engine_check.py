"""The node's check `engine`, with both speed-ups, against official vLLM on one GPU."""

import json

import pytest

from sparkfleet.checks.small_launch import small_launch
from sparkfleet.cluster.speedups import DRAFTING, EIGHT_BITS
from sparkfleet.models import assumed
from sparkfleet_runtime.node.checks.workload import judge
from sparkfleet_runtime.node.state import Parallelism
from sparkfleet_runtime.plugin.launch import DUMMY_MTP_EXPERTS
from tests.gpu import launches
from tests.gpu.cluster import Cluster
from tests.plugin.drafters import dflash2_config

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("drafter", "tensor", "pipeline"),
    [("bf16", 4, 1), ("exl3", 4, 1), ("dflash2", 4, 1), ("dflash2", 2, 1), ("exl3", 1, 3), ("bf16", 8, 1)],
)
def test_the_check_passes(tmp_path, drafter, tensor, pipeline):
    serving = launches.arguments(eight_bits=False, drafting=False)
    named = dflash2_config(hidden=4096, vocabulary=154880) if drafter == "dflash2" else None
    model = assumed("cuda").on(Parallelism(tensor, pipeline))
    small = small_launch(model, serving, (DRAFTING, EIGHT_BITS), named, tmp_path / "drafter")
    configs = {
        "model": small.subject["model"] | {DUMMY_MTP_EXPERTS: drafter},
        "drafter": small.subject["drafter"],
    }
    for name, config in configs.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    with Cluster(tmp_path / "cluster", tmp_path / "model", small.args, tensor, pipeline) as cluster:
        cluster.wait_until_serving()
        assert "tokens drafted" in judge(cluster.server, small.subject["workload"])
