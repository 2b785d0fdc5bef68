"""What the check `engine` takes from the real launch."""

from dataclasses import replace
from pathlib import Path

import pytest

from sparkfleet.checks.small_launch import small_launch
from sparkfleet.cluster import speedups
from sparkfleet.models import assumed
from sparkfleet.site.engine_flags import last_value
from sparkfleet_runtime.node.state import Parallelism
from sparkfleet_runtime.plugin import launch
from tests.plugin.launches import gb10_launch

GLM = assumed("cuda")
BOTH = [speedups.DRAFTING, speedups.EIGHT_BITS]
SHARED_INDICES = "index_share_for_mtp_iteration"


def batches(*engine_args, names=BOTH):
    return small_launch(GLM, gb10_launch(engine_args=engine_args)["args"], names).subject["workload"][
        "batches"
    ]


def test_it_has_the_real_launchs_speedups_and_batch_limits():
    plain = gb10_launch()["args"]
    real, small = speedups.arguments(plain, BOTH), small_launch(GLM, plain, BOTH).args
    for flag in ("--quantization", "--speculative-config", "--max-num-seqs", "--max-num-batched-tokens"):
        assert last_value(small, flag) == last_value(real, flag) is not None
    assert last_value(small, "--quantization") == launch.QUANTIZATION_INT8
    assert last_value(small, "--load-format") == launch.DUMMY_FORMAT


def test_the_prefill_chunk_reaches_the_default_launch_and_the_check():
    plain = gb10_launch()["args"]
    for arguments in (plain, small_launch(GLM, plain, BOTH).args):
        assert last_value(arguments, "--max-num-batched-tokens") == str(launch.PREFILL_CHUNK)


def test_it_gets_the_flags_that_choose_kernels_and_no_others():
    kept = ["--block_size=256", "-cc.mode", "0", "-O1", "--no-enable-prefix-caching", "--dtype", "half"]
    kept += ["--cudagraph-capture-sizes", "6", "12", "--quantization-config", "{}", "--no-async-scheduling"]
    kept += ["--additional-config.kda_prefill_backend=triton", "--moe-backend", "marlin", "-ep"]
    kept += ["--no-enable-flashinfer-autotune", "--sparse-indexer-topk-backend", "torch"]
    others = ["--max-model-len", "-1", "--lora-modules", "a=/a", "b=/b", "--speculative-config.model=/draft"]
    arguments = small_launch(GLM, [*others, *kept, *others]).args
    assert [word for word in arguments if word in kept + others] == kept


@pytest.mark.parametrize(("asked", "tried"), [("fp8", "fp8"), ("bitsandbytes", None)])
def test_a_plain_model_is_quantised_as_the_launch_says_if_random_weights_can_be(asked, tried):
    plain = replace(GLM, exl3=False).on(Parallelism(4, 1))
    assert last_value(small_launch(plain, ["-q", asked]).args, "--quantization") == tried


def test_an_owners_drafting_is_tried_if_it_needs_no_weights():
    own = ["--spec-method", "ngram", "--spec-tokens=3"]
    small = small_launch(GLM, own)
    assert [word for word in small.args if word in own] == own
    assert not small.subject["workload"]["drafts"], "a prompt may hold no n-gram to draft from"


def test_the_batches_are_padded_and_one_holds_a_long_chunk():
    assert {1, 3, 5, 7} <= set(map(len, batches()))
    assert max(map(max, batches())) > 1024 < launch.PREFILL_CHUNK
    assert max(map(len, batches("--max-num-seqs=2"))) == 2
    assert max(map(max, batches("--max-num-seqs=1"))) > 1024


def test_every_step_of_the_draft_schedule_is_reached(monkeypatch):
    monkeypatch.setattr(launch, "_MTP_SCHEDULE", [(1, 3, 3), (4, 4, 2), (5, 11, 1), (12, 99, 0)])
    assert {4, 12} <= set(map(len, batches("--max-num-seqs", "16")))
    assert 12 not in map(len, batches("--max-num-seqs", "11"))


def test_a_large_batch_limit_stops_at_what_the_small_cache_holds():
    small = small_launch(GLM, ["--max-num-seqs", "4096"])
    assert last_value(small.args, "--max-num-seqs") == str(GLM.small.limits["max-num-seqs"])


@pytest.mark.parametrize("form", ["bf16", "exl3"])
def test_the_mtp_layer_has_the_artifacts_form(form):
    config = small_launch(replace(GLM, mtp_experts=form), [], BOTH).subject["model"]
    assert (config[launch.DUMMY_MTP_EXPERTS], config["text_config"]["num_nextn_predict_layers"]) == (form, 1)
    assert launch.DUMMY_MTP_EXPERTS not in GLM.small.config


@pytest.mark.parametrize(
    ("model", "shared"),
    [
        (GLM, True),
        (replace(GLM, assumed=False, config={"text_config": {SHARED_INDICES: True}}), True),
        (replace(GLM, assumed=False, config={"text_config": {}}), False),
    ],
)
def test_the_mtp_layer_shares_its_attention_indices_as_the_models_does(model, shared):
    assert small_launch(model, [], BOTH).subject["model"]["text_config"][SHARED_INDICES] is shared


def test_a_named_drafter_reads_layers_that_the_small_model_has():
    config = {
        "layer_types": ["sliding_attention"] * 5,
        "eagle_aux_hidden_state_layer_ids": [20, 40],
        "dflash_config": {"block_size": 8, "target_layer_ids": [5, 14, 24, 33, 42]},
    }
    small = small_launch(GLM, [], BOTH, config, Path("/draft"))
    assert small.subject["drafter"] == config | {
        "eagle_aux_hidden_state_layer_ids": [1, 2],
        "dflash_config": {"block_size": 8, "target_layer_ids": [1, 2, 3]},
    }
    assert '"model":"/draft"' in last_value(small.args, "--speculative-config")
    assert small_launch(GLM, [], [speedups.EIGHT_BITS], config).subject["drafter"] is None
