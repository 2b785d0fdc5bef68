"""Every layout is accepted, and holds the same model."""

import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from sparkfleet.synth import LAYOUTS, synthesize
from sparkfleet_runtime.artifact import check, open_artifact
from sparkfleet_runtime.experts import TPRankEXL3Experts, dense_weight
from tests.artifact.support import BITMAP, INDEX, SMALL, TIERS, editing, part, read, tensor_name
from tests.threads import one_thread

LAYER, LIMIT = 4, 1.5
BY_PROJECTION = {(2, 2, 3): 5, (3, 2, 4): 4}
MIXES = {"q4": {4: 9}, "3.0bpw": {3: 9}, "tr3-2.0bpw": {2: 9}, "by-projection": BY_PROJECTION}


def routing():
    random = torch.Generator().manual_seed(0)
    ids = torch.arange(9).view(3, 3)  # every expert is hit
    return torch.randn(3, 128, generator=random), ids, torch.rand(3, 3, generator=random)


@one_thread()
def partial_outputs(root):
    ranks = [
        TPRankEXL3Experts(root, LAYER, rank, "cpu", out_dtype=torch.float32, swiglu_limit=LIMIT)
        for rank in range(4)
    ]
    return torch.stack([experts(*routing()) for experts in ranks])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_passes_the_deep_check(sound, layout):
    report = check(sound(layout), deep=True)
    mix = MIXES.get(layout, TIERS)
    tiers = {"/".join(map(str, k)) if isinstance(k, tuple) else str(k): count for k, count in mix.items()}
    assert report.problems == []
    assert report.layers == {"3": tiers, "4": tiers}


@pytest.fixture(scope="module")
def hybrid_outputs(sound):
    return partial_outputs(sound("hybrid"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "hybrid"])
def test_each_rank_computes_the_same_in_every_layout(sound, hybrid_outputs, tmp_path, layout):
    if layout in MIXES:
        expected = partial_outputs(synthesize(tmp_path, "unsliced", tiers=MIXES[layout], **SMALL))
    else:
        expected = hybrid_outputs
    assert torch.equal(partial_outputs(sound(layout)), expected)


def test_the_ranks_sum_to_the_whole_layer_as_the_safetensors_library_reads_it(sound, hybrid_outputs):
    stored = {}
    for path in sound("unsliced").glob("*.safetensors"):
        stored |= load_file(path)

    def weight(expert, projection):
        names = [tensor_name(expert, f"{projection}_proj.{f}", LAYER) for f in ("trellis", "suh", "svh")]
        return dense_weight(*(stored[name] for name in names)).float()

    states, ids, weights = routing()
    whole = torch.zeros_like(states)
    for token, state in enumerate(states):
        for expert, share in zip(ids[token].tolist(), weights[token], strict=True):
            gate = torch.nn.functional.silu((state @ weight(expert, "gate")).clamp(max=LIMIT))
            up = (state @ weight(expert, "up")).clamp(-LIMIT, LIMIT)
            whole[token] += share * (gate * up) @ weight(expert, "down")
    assert whole.std() > 0.1
    torch.testing.assert_close(hybrid_outputs.sum(0), whole, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("layout", ["shadowed", "sidecars"])
def test_a_shadow_copy_is_never_located(sound, layout):
    root = sound(layout)
    kept = read(root / part(2, "json"))["experts"][0]
    with safe_open(root / part(kept % 2), "pt") as tail:
        assert tail.get_slice(tensor_name(kept, "up_proj.rank0.trellis")).get_shape()[2] == 2 * 16
    expert = open_artifact(root).experts(3, 0)[0][kept]
    assert {(projection.k, projection.trellis.file) for projection in expert} == {(4, root / part(2))}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_retained_tensors_are_all_but_the_experts(sound, layout):
    def names(root):
        return sorted(name for names in open_artifact(root).retained_tensors().values() for name in names)

    indexed = read(sound("unsliced") / INDEX)["weight_map"]
    assert names(sound(layout)) == sorted(name for name in indexed if ".mlp.experts." not in name)
    assert not any("layer-" in path.name for path in open_artifact(sound(layout)).retained_shards())


def test_a_snapshot_is_made_of_links_and_has_the_size_of_their_targets(sound):
    files = [path for path in sound("snapshot").rglob("*") if path.is_file()]
    assert files and all(path.is_symlink() for path in files)
    assert check(sound("snapshot")).size == check(sound("hybrid")).size


def test_layers_may_be_a_link_to_another_disk(hybrid, tmp_path):
    before = check(hybrid)
    (hybrid / "layers").symlink_to(shutil.move(hybrid / "layers", tmp_path / "elsewhere"))
    (hybrid / "retained/loop").symlink_to(hybrid)
    assert check(hybrid) == before


def test_a_layer_needs_no_other_layers_files(hybrid):
    for path in [*hybrid.glob("layers/layer-03-*"), *hybrid.glob("retained/*")]:
        path.unlink()
    with editing(hybrid / BITMAP) as bitmap:
        del bitmap["layers"]["3"]
    assert len(open_artifact(hybrid).experts(4, 0)[0]) == 9


def test_code_in_an_artifact_is_not_run(hybrid, tmp_path):
    (hybrid / "loader.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with editing(hybrid / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "loader.Config"}
        config["quantization_config"] |= {"requires_custom_loader": True, "quant_method": "anything"}
    assert check(hybrid).ok
    assert TPRankEXL3Experts(hybrid, 3, 0, "cpu").num_experts == 9
    assert not (tmp_path / "ran").exists()
