"""The plugin in the official release's own GLM-5.3-Flash, loaded on four ranks."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sparkfleet.artifacts.synth import LAYOUTS, synthesize
from sparkfleet.checks.small_model import SMALL_MODELS
from sparkfleet_runtime.artifact import open_artifact
from sparkfleet_runtime.experts.samples import relative_error
from sparkfleet_runtime.plugin.launch import ARGUMENTS
from tests.plugin import official
from tests.plugin.dense import dense_model

pytestmark = pytest.mark.slow

SIZES = {"experts": 12, "tiers": {2: 5, 3: 4, 4: 3}}
COMMON = ["--tensor-parallel-size=4", "--dtype=float32", "--enforce-eager"]
STATES = torch.randn(9, 256, generator=torch.Generator().manual_seed(0))
LAYER = "model.language_model.layers.3"
# Each is named as the artifact has it, and as vLLM does. The first is one half of a fused parameter.
LOST = {
    f"{LAYER}.mlp.shared_experts.up_proj.weight": "layers.3.mlp.shared_experts.gate_up_proj.weight",
    f"{LAYER}.mlp.gate.e_score_correction_bias": "layers.3.mlp.gate.e_score_correction_bias",
}


def without(folder, tensor):
    """An artifact whose own check cannot see the loss, since it has no index."""
    root = synthesize(folder, "sidecars", **SIZES)
    shard = next(shard for shard, names in open_artifact(root).retained_tensors().items() if tensor in names)
    kept = {name: value.clone() for name, value in load_file(shard).items() if name != tensor}
    save_file(kept, shard, {"format": "pt"})
    return root


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    whole = {layout: synthesize(folder / layout, layout, **SIZES) for layout in LAYOUTS}
    return whole | {tensor: without(folder / tensor, tensor) for tensor in LOST}


@pytest.fixture(scope="module")
def loaded(roots, tmp_path_factory):
    stored = [*ARGUMENTS, *COMMON, "--max-model-len=64"]
    launches = {name: [root, *stored, "--language-model-only"] for name, root in roots.items()}
    launches["vision"] = [roots["hybrid"], *stored]
    bare, small = tmp_path_factory.mktemp("dummy"), SMALL_MODELS["cpu"]
    (bare / "config.json").write_text(json.dumps(small.config()))
    launches["dummy"] = [bare, *small.arguments([]), *COMMON]
    snippet = "from tests.plugin.ranks import load_all; result = load_all(*given)"
    return official.run(snippet, [launches, STATES.tolist()])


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
    for rank in loaded[tensor]:
        assert LOST[tensor] in rank["error"]


def test_dummy_weights_need_only_a_config(loaded):
    first, *others = loaded["dummy"]
    outputs = torch.tensor(first["outputs"])
    assert outputs.shape == (1, *STATES.shape)
    # vLLM's own dummy weights are within 1e-3, so this much can only have come from the routed experts.
    assert outputs.isfinite().all() and outputs.abs().mean() > 1e-2
    assert [rank["outputs"] for rank in others] == [first["outputs"]] * 3
    assert first["shards"] == []
