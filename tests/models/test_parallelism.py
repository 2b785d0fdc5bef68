"""Which parallelism a cluster gets for a model, and what the plan says of it."""

from dataclasses import replace
from pathlib import Path

import pytest

from sparkfleet import artifacts
from sparkfleet.checks.small_launch import small_launch
from sparkfleet.cluster import speedups
from sparkfleet.models import parallelism, sizes
from sparkfleet.site.host_settings import read_settings
from sparkfleet.site.stack import PatchEntry, find_stack
from sparkfleet.synth import synthesize
from sparkfleet_runtime.artifact.config import parse_config
from sparkfleet_runtime.artifact.ranks import tensor_sizes
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving.launch import command
from tests.artifact.plain import write_plain
from tests.artifact.support import SMALL
from tests.models import pipeline_table
from tests.models.planning import notes

SMOL = {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536, "vocab_size": 49152}
TWELVE = {"num_attention_heads": 12, "num_key_value_heads": 12}
AWQ = {"quantization_config": {"quant_method": "awq", "group_size": 128}}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
MAMBA = {"architectures": ["Zamba2ForCausalLM"]}
THREE_STAGES = SMALL | {"layers": 12}
HYBRID = ["linear_attention"] * 3 + ["full_attention"]
EXPERTS = [f"model.language_model.layers.{layer}.mlp.experts.0.up_proj.weight" for layer in (3, 4)]
PLAIN_GLM = FP8 | {"model_type": "glm5_next", "names": EXPERTS}


@pytest.fixture
def llama(tmp_path):
    return write_plain(tmp_path / "llama", num_hidden_layers=8)


@pytest.mark.parametrize(
    ("config", "hosts", "expected", "said"),
    [
        ({}, 1, (1, 1), "lab runs on one rank."),
        ({}, 2, (2, 1), "lab runs 2 tensor-parallel ranks."),
        ({}, 3, (1, 3), "a pipeline of 3 stages, since its 8 attention heads do not divide among 3 ranks"),
        ({}, 6, (2, 3), "a pipeline of 3 stages, each of 2 tensor-parallel ranks"),
        ({}, 8, (8, 1), "8 tensor-parallel ranks"),
        ({"num_key_value_heads": 1}, 4, (4, 1), "4 tensor-parallel ranks"),
        (SMOL, 3, (3, 1), "3 tensor-parallel ranks"),
        (SMOL, 4, (1, 4), "9 attention heads"),
        ({"num_attention_heads": None, "n_head": 25}, 4, (1, 4), "25 attention heads"),
        ({"text_config": {"num_attention_heads": 14}}, 4, (2, 2), "14 attention heads"),
        (TWELVE | {"num_key_value_heads": 6}, 4, (2, 2), "6 key-value heads"),
        ({"linear_num_value_heads": 6}, 4, (2, 2), "6 linear attention heads"),
        ({"linear_attn_config": {"num_heads": 6}}, 4, (2, 2), "6 linear attention heads"),
        (TWELVE | {"intermediate_size": 2048}, 3, (1, 3), "MLP's width of 2,048"),
        (TWELVE | {"num_experts": 8, "moe_intermediate_size": 512}, 3, (1, 3), "experts' width of 512"),
        (TWELVE | {"vocab_size": 50257}, 3, (3, 1), "3 tensor-parallel ranks"),
        (TWELVE | {"vocab_size": 32000}, 3, (1, 3), "padded vocabulary of 32,000"),
        (AWQ | {"intermediate_size": 18944}, 4, (4, 1), "4 tensor-parallel ranks"),
        (AWQ | {"intermediate_size": 18944}, 8, (4, 2), "148 quantisation groups"),
        (FP8 | {"intermediate_size": 8960}, 4, (2, 2), "70 quantisation groups"),
        (FP8 | {"num_local_experts": 8, "intermediate_size": 1536}, 8, (8, 1), "8 tensor-parallel ranks"),
    ],
)
def test_the_parallelism_follows_from_the_model_and_the_hosts(plan, tmp_path, config, hosts, expected, said):
    planned = plan(write_plain(tmp_path / "model", **config), hosts=hosts)
    assert planned.problems == ""
    assert state.parallelism(planned.launch) == expected
    assert ("pipeline" in planned.launch) == (expected[1] > 1)
    assert said in notes(planned)


def test_the_command_gets_the_pipeline(plan, llama):
    words = command(Layout(Path("/opt/sparkfleet")), plan(llama, hosts=6).launch, rank=5)
    assert {"--tensor-parallel-size=2", "--pipeline-parallel-size=3", "--nnodes=6"} <= set(words)


def test_a_ring_gets_only_stages_that_are_neighbours(plan, tmp_path):
    model = write_plain(tmp_path / "model", num_attention_heads=14, num_key_value_heads=2)
    assert state.parallelism(plan(model, ring=True).launch) == (1, 4)
    assert "share no cable" in plan(model, ring=True, pipeline_stages=2).problems


@pytest.mark.parametrize(
    ("config", "hosts", "reason"),
    [
        ({}, 7, "8 attention heads do not divide among 7 ranks, and its 6 layers are too few for 7 stages"),
        (MAMBA, 3, "vLLM has no pipeline for Zamba2ForCausalLM"),
        (PLAIN_GLM, 3, "no pipeline for glm-5.3-flash without EXL3 experts"),
    ],
)
def test_what_cannot_work_is_refused_with_a_cluster_that_would(plan, tmp_path, config, hosts, reason):
    planned = plan(write_plain(tmp_path / "model", **config), hosts=hosts)
    assert reason in planned.problems
    assert "smallest cluster that would serve it has 1 host" in planned.problems
    assert planned.changes() == [] and planned.model.small is None


def test_a_patched_vllm_may_have_a_pipeline_that_the_release_lacks(plan, tmp_path):
    stack = find_stack("gb10").model_copy(update={"patches": (PatchEntry(path="own.diff", source="vllm"),)})
    planned = plan(write_plain(tmp_path / "model", **MAMBA), hosts=3, stack=stack)
    assert (planned.problems, planned.launch["pipeline"]) == ("", 3)


@pytest.mark.slow
def test_the_table_of_architectures_is_that_of_the_pinned_vllm():
    assert parallelism.NO_PIPELINE.read_text() == pipeline_table.table()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"pipeline_stages": 2}, (2, 2)),
        ({"pipeline_stages": "4"}, (1, 4)),
        ({"pipeline_stages": 2, "engine_args": "-tp 2"}, (2, 2)),
        ({"engine_args": "vllm serve m --tensor-parallel-size 4 --nnodes 4"}, (4, 1)),
        ({"engine_args": "-tp 2 -pp 2"}, (2, 2)),
        ({"engine_args": "--pipeline-parallel-size=4"}, (1, 4)),
    ],
)
def test_a_setting_or_a_recipe_overrides_it(plan, llama, settings, expected):
    planned = plan(llama, **settings)
    assert (planned.problems, state.parallelism(planned.launch)) == ("", expected)
    assert "as you ask" in notes(planned)


@pytest.mark.parametrize(
    ("hosts", "settings", "said"),
    [
        (
            4,
            {"engine_args": "-tp 2 --nnodes 2"},
            "not suit --tensor-parallel-size 2 --nnodes 2. Take that out",
        ),
        (2, {"engine_args": "-tp 4"}, "lab has 2 hosts with one rank each"),
        (4, {"engine_args": "-pp 3"}, "not suit --pipeline-parallel-size 3"),
        (4, {"engine_args": "-tp 4", "pipeline_stages": 2}, "not suit --tensor-parallel-size 4"),
        (4, {"engine_args": "-pp 4", "pipeline_stages": 2}, "and sparkfleet_pipeline_stages differ"),
        (4, {"pipeline_stages": 3}, "Set it to 1, 2 or 4"),
        (1, {"pipeline_stages": 2}, "lab has 1 host. Set it to 1"),
    ],
)
def test_sizes_for_another_cluster_stop_a_deploy_with_or_without_a_model(plan, llama, hosts, settings, said):
    assert said in plan(None, roles=[artifacts.model], hosts=hosts, **settings).problems
    assert said in plan(llama, roles=[artifacts.sync], hosts=hosts, **settings).problems


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"pipeline_stages": 1}, "Take out sparkfleet_pipeline_stages, and it runs a pipeline of 3 stages"),
        ({"engine_args": "-tp 3"}, "Take out --tensor-parallel-size"),
        ({"engine_env": {"VLLM_PP_LAYER_PARTITION": "2,3,3"}}, "Take VLLM_PP_LAYER_PARTITION out"),
    ],
)
def test_an_override_that_the_model_does_not_allow_is_refused(plan, llama, settings, said):
    assert said in plan(llama, hosts=3, **settings).problems


@pytest.mark.parametrize("value", [0, 9, True, "two", 1.5, [2]])
def test_a_wrong_number_of_stages_is_a_mistake(value):
    (mistake,) = read_settings({"sparkfleet_pipeline_stages": value})[1]
    assert "sparkfleet_pipeline_stages: expected auto or a number from 1 to 8" in mistake


def test_exl3_experts_are_cut_only_as_their_width_allows(plan, tmp_path):
    model = synthesize(tmp_path / "glm", **THREE_STAGES)
    planned = plan(model, hosts=3)
    assert (planned.problems, state.parallelism(planned.launch)) == ("", (1, 3))
    narrow = replace(planned.model, config={"num_attention_heads": 8})
    assert parallelism.tensor_obstacle(narrow, 4) is None
    assert "only among 1, 2 or 4 ranks" in parallelism.tensor_obstacle(narrow, 8)


def test_in_a_pipeline_only_the_mtp_layer_drafts(plan, tmp_path):
    model = synthesize(tmp_path / "glm", mtp="exl3", **THREE_STAGES)
    planned = plan(model, hosts=3)
    wish = speedups.wanted(planned.run, planned.cluster, planned.launch["args"])
    assert wish.names == [speedups.DRAFTING, speedups.EIGHT_BITS]
    drafter = str(write_plain(tmp_path / "drafter", tokenizer=False))
    assert plan(model, hosts=2, drafter=drafter).problems == ""
    assert "cannot draft: the model runs as a pipeline" in plan(model, hosts=3, drafter=drafter).problems


@pytest.mark.parametrize("stack", ["gb10", "sandbox"])
@pytest.mark.parametrize("hosts", range(1, 9))
def test_without_a_model_every_size_gets_a_small_model_that_suits_it(plan, stack, hosts):
    planned = plan(None, roles=[artifacts.model], hosts=hosts, stack=find_stack(stack))
    tensor, stages = state.parallelism(planned.launch)
    assert planned.problems == ""
    assert tensor == {1: 1, 2: 2, 3: 1, 4: 4, 5: 1, 6: 2, 7: 1, 8: 8}[hosts]

    config = small_launch(planned.model, planned.launch["args"], [speedups.DRAFTING]).subject["model"]
    parsed = parse_config(config | {"quantization_config": {"quant_method": "exl3", "mcg": True}}, dict)
    assert parallelism.uneven_part(config, tensor) is None
    assert tensor in tensor_sizes(parsed.expert_width or 2048)
    for stage in parallelism.stage_layers(parsed.num_layers, stages):
        assert len(set(stage) & set(parsed.moe_layers)) == 1


def test_a_plain_small_model_has_a_layer_for_every_stage(plan, llama):
    assert sizes.size(plan(llama, hosts=7).model.small.config, sizes.LAYERS) == 7
    assert sizes.size(plan(llama, hosts=8).model.small.config, sizes.LAYERS) == 2


def test_every_stage_needs_a_layer_of_full_attention(plan, tmp_path):
    said = "too few for 3 stages with a layer of full attention in each"
    assert said in plan(synthesize(tmp_path / "glm", **SMALL), hosts=3).problems
    assert (
        said
        in plan(
            write_plain(tmp_path / "short", num_hidden_layers=8, layer_types=HYBRID * 2), hosts=3
        ).problems
    )

    planned = plan(write_plain(tmp_path / "long", num_hidden_layers=24, layer_types=HYBRID * 6), hosts=3)
    assert planned.problems == ""
    assert planned.model.small.config["layer_types"] == HYBRID * 3


def test_layers_that_are_left_over_go_to_the_stages_before_the_last():
    assert [len(stage) for stage in parallelism.stage_layers(45, 7)] == [6, 6, 6, 7, 7, 7, 6]
