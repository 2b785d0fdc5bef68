"""What the loader refuses. The check gives the same message."""

import re
import shutil

import pytest

from sparkfleet_runtime.artifact import ArtifactError, check, open_artifact
from tests.artifact.support import (
    BITMAP,
    CONFIG,
    INDEX,
    assert_listed,
    assert_only_warned,
    assert_record_fault,
    assert_refused,
    editing,
    editing_tensors,
    part,
    read,
    real_size,
    rename_tensors,
    tensor_name,
)


@pytest.mark.parametrize("state", ["FAIL", "pass", None])
def test_a_bitmap_that_is_not_pass_and_no_index(copy, state):
    root = copy("sidecars")
    with editing(root / BITMAP) as bitmap:
        bitmap["state"] = state
    with pytest.raises(ArtifactError, match=f"state is {state!r}, not 'PASS', so layer 3"):
        open_artifact(root).experts(3, 0)
    assert_listed(check(root).problems, BITMAP, "not 'PASS'")


def test_beside_an_index_only_a_state_that_means_failure_is_refused(hybrid):
    with editing(hybrid / BITMAP) as bitmap:
        bitmap["state"] = "STRUCTURAL_PASS"
    assert (check(hybrid).problems, check(hybrid).edited) == ([], [BITMAP])
    with editing(hybrid / BITMAP) as bitmap:
        bitmap["state"] = "failed"
    assert_refused(hybrid, BITMAP, "state is 'failed'")


@pytest.mark.parametrize("layout", ["hybrid", "sidecars"])
def test_an_expert_missing_from_the_bitmaps_lists(copy, layout):
    root = copy(layout)
    with editing(root / BITMAP) as bitmap:
        expert = bitmap["layers"]["3"]["tail_k3"].pop()
    assert_record_fault(root, BITMAP, f"layer 3 expert {expert} is missing")


def test_an_expert_missing_from_expert_k(copy):
    root = copy("shadowed")
    with editing(root / BITMAP) as bitmap:
        bitmap["layers"]["3"]["expert_k"].pop()
    assert_record_fault(root, BITMAP, "layer 3 expert 8 is missing")


def test_a_layer_missing_from_the_bitmap(hybrid):
    with editing(hybrid / BITMAP) as bitmap:
        del bitmap["layers"]["3"]
    assert_record_fault(hybrid, BITMAP, "layer 3 has neither")


@pytest.mark.parametrize("again", ["tail_k2", "keep_k4"])
def test_an_expert_twice_in_the_bitmap(copy, again):
    root = copy("sidecars")
    with editing(root / BITMAP) as bitmap:
        lists = bitmap["layers"]["3"]
        lists[again].append(expert := lists["tail_k2"][0])
    assert_record_fault(root, BITMAP, f"layer 3 expert {expert} is listed twice")


def test_a_bitmap_that_contradicts_itself(hybrid):
    with editing(hybrid / BITMAP) as bitmap:
        lists = bitmap["layers"]["3"]
        lists["tail_k3"].append(expert := lists["tail_k2"].pop())
    assert_record_fault(hybrid, f"layer 3 expert {expert} has K=2 in expert_k", "list for K=3")


@pytest.mark.parametrize("k", [1, 5, 2.5, "3", True, None])
def test_a_bitmap_k_outside_2_to_4(hybrid, k):
    with editing(hybrid / BITMAP) as bitmap:
        bitmap["layers"]["3"]["expert_k"][5] = k
    assert_record_fault(hybrid, f"layer 3 expert 5 has K={k!r}, not an integer from 2 to 4")


@pytest.mark.parametrize("layout", ["hybrid", "sidecars"])
def test_an_expert_missing_from_the_sidecars(copy, layout):
    root = copy(layout)
    with editing(root / part(0, "json")) as sidecar:
        expert = sidecar["experts"].pop()
    assert_record_fault(root, "layers/layer-03-part-*.json", f"layer 3 expert {expert} is missing")


@pytest.mark.parametrize("layout", ["hybrid", "sidecars"])
def test_an_expert_twice_in_the_sidecars(copy, layout):
    root = copy(layout)
    expert = read(root / part(2, "json"))["experts"][0]
    with editing(root / part(0, "json")) as sidecar:
        sidecar["experts"].append(expert)
    assert_record_fault(root, f"layer 3 expert {expert} is listed twice")


@pytest.mark.parametrize(("layout", "words"), [("hybrid", "the sidecars say"), ("sidecars", "is missing")])
def test_a_sidecar_that_claims_another_shards_expert(copy, layout, words):
    root = copy(layout)
    with editing(root / part(0, "json")) as owner, editing(root / part(1, "json")) as other:
        other["experts"].append(expert := owner["experts"].pop())
    assert_record_fault(root, f"layer 3 expert {expert}", words)


def test_an_expert_missing_from_the_index(hybrid):
    rename_tensors(hybrid, lambda name: None if name.startswith(tensor_name(7, "")) else name)
    assert_refused(hybrid, INDEX, "layer 3 expert 7 is missing")


def test_more_experts_than_the_config_has(copy):
    root = copy("unsliced")
    with editing(root / CONFIG) as config:
        config["text_config"]["n_routed_experts"] = 8
    assert_refused(root, "layer 3 expert 8 is not one of 0 to 7")


@pytest.mark.parametrize("projection", ["gate_proj", "up_proj", "down_proj"])
def test_a_tensor_whose_k_is_not_the_bitmaps_and_no_index(copy, projection):
    root = copy("sidecars")
    expert = read(root / part(2, "json"))["experts"][1]
    name = tensor_name(expert, f"{projection}.rank2.trellis")
    with editing_tensors(root, part(2)) as kinds:
        kinds[name] = ("I16", (8, 8, 48))
    assert_refused(root, part(2), f"layer 3 expert {expert} is packed at K=3", "says 4", rank=2)


def test_beside_an_index_the_tensors_overrule_the_bitmap(copy):
    root = copy("shadowed")
    with editing(root / BITMAP) as bitmap:
        tiers = bitmap["layers"]["3"]["expert_k"]
        tiers[expert := tiers.index(4)] = 2
    assert_only_warned(root, f"layer 3 expert {expert} has K=2, but is packed at K=4")
    assert open_artifact(root).experts(3, 0)[0][expert].gate.k == 4


@pytest.mark.parametrize(
    ("tail", "kind", "words"),
    [
        ("up_proj.rank1.trellis", ("I16", (8, 8, 80)), "packed at K=5"),
        ("up_proj.rank1.trellis", ("I16", (8, 8, 16)), "packed at K=1"),
        ("up_proj.rank1.trellis", ("I16", (8, 8, 40)), "packed at K=2.5"),
        ("up_proj.rank1.trellis", ("I16", (64, 48)), "not 3 axes"),
        ("up_proj.rank1.trellis", ("I16", (4, 16, 48)), "shape [4, 16, 48], expected [8, 8, 48]"),
        ("up_proj.rank1.trellis", ("F16", (8, 8, 48)), "dtype F16, expected I16"),
        ("down_proj.rank1.suh", ("BF16", (128,)), "dtype BF16, expected F16"),
        ("gate_proj.rank1.svh", ("F16", (256,)), "shape [256], expected [128]"),
        ("gate_proj.rank1.svh", None, "missing its tensor gate_proj.rank1.svh"),
        ("gate_proj.rank1.mcg", None, "missing its tensor gate_proj.rank1.mcg"),
    ],
)
def test_a_wrong_tensor(copy, tail, kind, words):
    root = copy("3.0bpw")
    with editing_tensors(root, part(0)) as kinds:
        del kinds[tensor_name(4, tail)]
        kinds |= {tensor_name(4, tail): kind} if kind else {}
    assert_refused(root, part(0), "layer 3 expert 4", words, rank=1)


def test_a_k4_count_other_than_the_config_declares(hybrid):
    with editing(hybrid / CONFIG) as config:
        config["quantization_config"]["k4_retained_experts_per_layer"] = 3
    assert_only_warned(hybrid, "layer 3 has 2 K4 experts, config.json declares 3")


def test_counts_and_sizes_that_published_configs_misstate_are_not_read(hybrid):
    with editing(hybrid / CONFIG) as config:
        del config["quantization_config"]["k4_retained_experts_per_layer"]
        config["quantization_config"] |= {"tail_experts_per_layer": 224, "tensor_parallel_size": 1}
    assert check(hybrid).ok


def test_a_folder_of_only_bitmap_and_layers_is_the_real_model_with_64_k4_experts(tmp_path):
    whole, root = real_size(tmp_path / "whole", "sidecars", layers=4), tmp_path / "bare"
    root.mkdir()
    for name in (BITMAP, "layers"):
        shutil.move(whole / name, root)
    (experts,) = open_artifact(root).experts(3, 1)
    assert (len(experts), experts.hidden_size, experts.width) == (288, 4096, 512)
    assert open_artifact(root).moe_layers == tuple(range(3, 45))

    # The shadow of a K4 expert takes its place, and all accounts agree on that.
    with editing(root / BITMAP) as bitmap, editing(root / part(2, "json")) as kept:
        bitmap["layers"]["3"]["tail_k2"].append(expert := bitmap["layers"]["3"]["keep_k4"].pop())
        kept["experts"].remove(expert)
    with editing(root / part(expert % 2, "json")) as tail:
        tail["experts"].append(expert)
    with pytest.raises(ArtifactError, match=r"layer 3 has 63 K4 experts, .* must have 64"):
        open_artifact(root).experts(3, 1)


@pytest.mark.parametrize(
    ("layer", "rank", "words"),
    [
        *((layer, 0, f"layer {layer!r} is out of range") for layer in (2, 5, -1, "3", 3.0)),
        *((3, rank, f"rank {rank!r} is out of range: layer 3") for rank in (4, -1, None)),
    ],
)
def test_a_layer_or_rank_out_of_range(sound, layer, rank, words):
    with pytest.raises(ArtifactError, match=re.escape(words)):
        open_artifact(sound("hybrid")).experts(layer, rank)


def test_an_edit_is_seen_though_the_index_is_kept_between_layers(hybrid):
    assert open_artifact(hybrid) is open_artifact(hybrid)
    open_artifact(hybrid).experts(3, 0)
    with editing(hybrid / INDEX) as index:
        del index["weight_map"][tensor_name(0, "up_proj.rank0.suh")]
    assert_refused(hybrid, "missing its tensor up_proj.rank0.suh")
