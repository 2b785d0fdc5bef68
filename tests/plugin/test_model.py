"""The plugin in the official release's own GLM-5.3-Flash, loaded on four ranks, or as two stages of two."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sparkfleet.checks.small_launch import small_launch
from sparkfleet.cluster.speedups import DRAFTING, EIGHT_BITS
from sparkfleet.models import assumed
from sparkfleet.synth import LAYOUTS, synthesize
from sparkfleet_runtime.artifact import open_artifact
from sparkfleet_runtime.experts import TPRankEXL3Experts
from sparkfleet_runtime.experts.samples import relative_error
from sparkfleet_runtime.node.state import Parallelism
from sparkfleet_runtime.plugin.launch import ARGUMENTS, drafting_arguments, in_eight_bits
from tests.plugin import official
from tests.plugin.dense import dense_model
from tests.plugin.drafters import write_dflash2

pytestmark = pytest.mark.slow

SIZES = {"experts": 12, "tiers": {2: 5, 3: 4, 4: 3}}
COMMON = ["--tensor-parallel-size=4", "--dtype=float32", "--enforce-eager"]
TWO_PAIRS = ["--tensor-parallel-size=2", "--pipeline-parallel-size=2"]
STATES = torch.randn(9, 256, generator=torch.Generator().manual_seed(0))
LAYER = "model.language_model.layers.3"
# Each is named as the artifact has it, and as vLLM does. The first is one half of a fused parameter.
LOST = {
    f"{LAYER}.mlp.shared_experts.up_proj.weight": "layers.3.mlp.shared_experts.gate_up_proj.weight",
    f"{LAYER}.mlp.gate.e_score_correction_bias": "layers.3.mlp.gate.e_score_correction_bias",
}
MTP = "model.language_model.layers.5"
# For the fast launch: a tensor, the value that one of its entries gets, and what the error names.
SPOILT = {
    "nan": (f"{LAYER}.self_attn.o_proj.weight", math.nan, "layers.3.self_attn.o_proj.weight"),
    "infinite": ("lm_head.weight", -math.inf, "lm_head.weight"),
    "nan in the drafter": (f"{MTP}.eh_proj.weight", math.nan, "layers.5.eh_proj.weight"),
    "infinite in its experts": (f"{MTP}.mlp.experts.7.up_proj.weight", math.inf, "w13_weight"),
}


def without(folder, tensor):
    """An artifact whose own check cannot see the loss, since it has no index."""
    root = synthesize(folder, "sidecars", **SIZES)
    shard = shard_of(root, tensor)
    kept = {name: value.clone() for name, value in load_file(shard).items() if name != tensor}
    save_file(kept, shard, {"format": "pt"})
    return root


def spoilt(folder, tensor, value, layers=5):
    root = synthesize(folder, mtp="bf16", layers=layers, **SIZES)
    shard = shard_of(root, tensor)
    tensors = {name: stored.clone() for name, stored in load_file(shard).items()}
    # In one row and one column of each rank's part.
    rows, columns = tensors[tensor].shape
    tensors[tensor][:: rows // 4, :: columns // 4] = value
    save_file(tensors, shard, {"format": "pt"})
    return root


def shard_of(root, tensor):
    return next(shard for shard, names in open_artifact(root).retained_tensors().items() if tensor in names)


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    whole = {layout: synthesize(folder / layout, layout, **SIZES) for layout in LAYOUTS}
    return whole | {tensor: without(folder / tensor, tensor) for tensor in LOST}


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    whole = {form: synthesize(folder / form, "unsliced", mtp=form, **SIZES) for form in ("bf16", "exl3")}
    return whole | {name: spoilt(folder / name, tensor, value) for name, (tensor, value, _) in SPOILT.items()}


def fast_launches(roots, with_mtp, folder):
    sixteen = [*ARGUMENTS, *COMMON, "--max-model-len=64", "--language-model-only"]
    eight = in_eight_bits(tuple(sixteen))
    launches = {name: [root, *eight, *drafting_arguments()] for name, root in with_mtp.items()}
    launches["bf16 in 16 bits"] = [with_mtp["bf16"], *sixteen, *drafting_arguments()]
    launches |= {f"{tensor} in 8 bits": [roots[tensor], *eight] for tensor in LOST}
    for name, lost in {"dflash2": None, "dflash2 in part": "layers.1.self_attn.k_proj.weight"}.items():
        drafter = folder / name.replace("dflash2", "drafter")
        # vLLM makes a table of sines for every position, which for a million takes gigabytes on each rank.
        write_dflash2(drafter, 256, 320, without=lost, positions=4096)
        launches[name] = [roots["hybrid"], *eight, *drafting_arguments(str(drafter))]
    return launches


def deep_launches(folder, bare):
    """Eight layers make two stages."""
    sixteen = (*ARGUMENTS, *COMMON, "--max-model-len=64", "--language-model-only")
    root = synthesize(folder / "sound", layers=8, mtp="exl3", **SIZES)
    tensor, value, _ = SPOILT["nan"]
    small = small_launch(assumed("cpu").on(Parallelism(2, 2)), [], (DRAFTING, EIGHT_BITS))
    (bare / "config.json").write_text(json.dumps(small.subject["model"]))
    return {
        "deep": [root, *sixteen],
        "pairs": [root, *sixteen, *TWO_PAIRS],
        "fast pairs": [root, *in_eight_bits(sixteen), *TWO_PAIRS, *drafting_arguments()],
        "nan in pairs": [spoilt(folder / "nan", tensor, value, layers=8), *sixteen, *TWO_PAIRS],
        "dummy pairs": [bare, *small.args, *COMMON, *TWO_PAIRS],
    }


@pytest.fixture(scope="module")
def loaded(roots, with_mtp, tmp_path_factory):
    stored = [*ARGUMENTS, *COMMON, "--max-model-len=64"]
    launches = {name: [root, *stored, "--language-model-only"] for name, root in roots.items()}
    launches["vision"] = [roots["hybrid"], *stored]
    dummies = {
        "dummy": small_launch(assumed("cpu"), []),
        "fast dummy": small_launch(assumed("cpu"), [], (DRAFTING, EIGHT_BITS)),
        "exl3 dummy": small_launch(replace(assumed("cpu"), mtp_experts="exl3"), [], (DRAFTING,)),
    }
    for name, small in dummies.items():
        bare = tmp_path_factory.mktemp("dummy")
        (bare / "config.json").write_text(json.dumps(small.subject["model"]))
        launches[name] = [bare, *small.args, *COMMON]
    launches |= fast_launches(roots, with_mtp, tmp_path_factory.mktemp("drafters"))
    launches |= deep_launches(tmp_path_factory.mktemp("deep"), tmp_path_factory.mktemp("dummy"))
    snippet = "from tests.plugin.ranks import load_all; result = load_all(*given)"
    return official.run(snippet, [launches, STATES.tolist(), ["deep", "pairs"]])


def test_the_routed_layers_match_transformers_on_every_rank(loaded, roots):
    layers = dense_model(roots["hybrid"]).model.language_model.layers[3:]
    with torch.no_grad():
        expected = torch.cat([layer.mlp(STATES[None]) for layer in layers])
    for rank in loaded["hybrid"]:
        assert relative_error(torch.tensor(rank["outputs"]), expected) < 1e-5


def test_vllm_holds_no_routed_expert_of_its_own(loaded):
    names = loaded["hybrid"][0]["parameters"]
    assert any(".mlp.shared_experts." in name for name in names)
    assert [name for name in names if ".mlp.experts." in name and "e_score" not in name] == []


@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - {"hybrid"}))
def test_every_layout_loads_the_same_model(loaded, layout):
    for rank, usual in zip(loaded[layout], loaded["hybrid"], strict=True):
        assert rank["parameters"] == usual["parameters"]
        assert rank["outputs"] == usual["outputs"]


@pytest.mark.parametrize("layout", ["hybrid", "sidecars", "q4"])
def test_vllm_reads_the_retained_shards_and_no_others(loaded, roots, layout):
    assert list(roots[layout].glob("layers/*.safetensors"))
    retained = {*roots[layout].glob("retained/*.safetensors"), *roots[layout].glob("*.safetensors")}
    for rank in loaded[layout]:
        assert sorted(map(Path, rank["shards"])) == sorted(retained)


def test_the_vision_tower_loads_when_it_is_asked_for(loaded):
    assert any(name.startswith("visual.") for name in loaded["vision"][0]["parameters"])
    assert loaded["vision"][0]["outputs"] == loaded["hybrid"][0]["outputs"]


@pytest.mark.parametrize("tensor", LOST)
def test_a_missing_weight_is_an_error_that_names_it(loaded, tensor):
    for rank in loaded[tensor] + loaded[f"{tensor} in 8 bits"]:
        assert LOST[tensor] in rank["error"]


def test_dummy_weights_need_only_a_config(loaded):
    first, *others = loaded["dummy"]
    outputs = torch.tensor(first["outputs"])
    assert outputs.shape == (1, *STATES.shape)
    assert outputs.isfinite().all() and outputs.abs().mean() > 1e-2
    assert [rank["outputs"] for rank in others] == [first["outputs"]] * 3
    assert first["shards"] == []


def test_dummy_weights_take_the_fast_launch_too(loaded):
    fast, plain = loaded["fast dummy"][0], loaded["dummy"][0]
    assert 0 < relative_error(torch.tensor(fast["head"]), torch.tensor(plain["head"])) < 0.01
    assert fast["drafter"]["method"] == "Int8MoEMethod"
    assert loaded["exl3 dummy"][0]["drafter"]["method"] == "EXL3MoEMethod"


def test_8_bits_reach_the_dense_layers_and_the_head_and_nothing_else(loaded):
    # At this size the other projections have too few inputs.
    assert loaded["bf16"][0]["int8"] == [
        *("down_proj", "fused_qkv_a_proj", "gate_up_proj", "in_proj_qkvbfg_a", "lm_head"),
    ]
    assert loaded["bf16 in 16 bits"][0]["int8"] == loaded["bf16 in 16 bits"][0]["drafter"]["int8"] == []


@pytest.mark.parametrize("part", ["head", "outputs"])
def test_8_bits_stay_close_to_the_stored_weights(loaded, part):
    for eight, sixteen in zip(loaded["bf16"], loaded["bf16 in 16 bits"], strict=True):
        assert 0 < relative_error(torch.tensor(eight[part]), torch.tensor(sixteen[part])) < 0.015


def test_an_mtp_layer_changes_nothing_in_the_model(loaded):
    assert loaded["bf16"][0]["parameters"] == loaded["exl3"][0]["parameters"]
    assert loaded["bf16 in 16 bits"][0]["parameters"] == loaded["hybrid"][0]["parameters"]


def test_bf16_experts_of_the_mtp_layer_become_int8_or_stay_with_vllm(loaded, with_mtp):
    name = f"{MTP}.mlp.experts.11.down_proj.weight"
    stored = load_file(shard_of(with_mtp["bf16"], name))[name]
    for rank, part in zip(loaded["bf16"], stored.chunk(4, dim=1), strict=True):
        assert 0 < relative_error(torch.tensor(rank["drafter"]["down"]), part) < 0.01
        assert "eh_proj" in rank["drafter"]["int8"]
    assert loaded["bf16 in 16 bits"][0]["drafter"]["method"] == "UnquantizedFusedMoEMethod"


def test_exl3_experts_of_the_mtp_layer_run_on_the_rows_that_drafts_come_from(loaded, with_mtp):
    ids = torch.arange(8).repeat(len(STATES), 1)
    limit = json.loads((with_mtp["exl3"] / "config.json").read_text())["text_config"]["swiglu_limit"]
    for rank, found in enumerate(loaded["exl3"]):
        experts = TPRankEXL3Experts(with_mtp["exl3"], 5, rank, "cpu", None, torch.float32, limit)
        expected = experts(STATES, ids, torch.ones(ids.shape))
        first, later = (torch.tensor(found["drafter"][name]) for name in ("first pass", "later pass"))
        assert relative_error(later, expected) < 1e-5
        assert relative_error(first[[2, 4]], expected[[2, 4]]) < 1e-5
        assert first.any(dim=1).nonzero().flatten().tolist() == [2, 4]


@pytest.mark.parametrize("fault", SPOILT)
def test_a_weight_that_is_not_finite_is_caught_before_it_is_quantised(loaded, fault):
    for rank in loaded[fault][:3]:
        assert SPOILT[fault][2] in rank["error"]


def test_a_named_drafter_loads_in_8_bits_and_is_checked(loaded):
    assert {"fc", "qkv_proj", "o_proj", "gate_up_proj"} <= set(loaded["dflash2"][0]["drafter"]["int8"])
    assert "layers.1.self_attn.qkv_proj.weight." in loaded["dflash2 in part"][0]["error"]


def test_two_stages_of_two_ranks_give_what_four_ranks_give(loaded):
    expected = torch.tensor(loaded["deep"][0]["final states"])
    for rank in loaded["pairs"][2:]:
        assert relative_error(torch.tensor(rank["final states"]), expected) < 1e-4


@pytest.mark.parametrize("launch", ["fast pairs", "dummy pairs"])
def test_a_stage_holds_only_its_own_layers_and_the_last_one_drafts(loaded, launch):
    def layers(rank):
        return {int(name.split(".")[3]) for name in rank["parameters"] if ".layers." in name}

    first, _, last, _ = loaded[launch]
    assert (layers(first), layers(last)) == ({0, 1, 2, 3}, {4, 5, 6, 7})
    assert "lm_head" in last["int8"]
    assert "gate_up_proj" in first["int8"]
    assert first["drafter"] is None
    assert "eh_proj" in last["drafter"]["int8"]


def test_the_drafter_of_a_pipeline_gets_the_embedding_that_the_first_stage_has(loaded):
    ranks = loaded["fast pairs"]
    for first, last in zip(ranks[:2], ranks[2:], strict=True):
        embedding = first["parameters"]["language_model.model.embed_tokens.weight"]
        assert last["drafter"]["embeddings"] == [embedding]


def test_a_weight_that_is_not_finite_is_caught_by_its_own_stage(loaded):
    errors = [rank.get("error", "") for rank in loaded["nan in pairs"]]
    assert [SPOILT["nan"][2] in error for error in errors] == [True, True, False, False]
