import json
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from sparkfleet_runtime.artifact import open_artifact
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.experts import TPRankEXL3Experts
from sparkfleet_runtime.experts.backends import reference
from sparkfleet_runtime.experts.samples import random_inputs, relative_error
from tests.experts.folders import LAYER, MIXED, random_ranks, whole_layer, write_layer

RANKS = random_ranks()
STATES, IDS, WEIGHTS = INPUTS = random_inputs(RANKS[0], 9, top_k=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_layer(tmp_path_factory.mktemp("layer"), RANKS)


def test_says_what_it_holds(folder):
    experts = TPRankEXL3Experts(str(folder), LAYER, 0, "cpu")
    assert (experts.num_experts, experts.expert_integer_k) == (8, MIXED)
    assert (experts.backend, experts.capturable) == ("reference", False)
    assert experts(*INPUTS, params={}).dtype == torch.float16


@pytest.mark.parametrize("limit", [10.0, 0.5, None])
def test_four_ranks_sum_to_the_whole_layer(folder, limit):
    layers = [TPRankEXL3Experts(folder, LAYER, r, "cpu", None, torch.float32, limit) for r in range(4)]
    found = sum(layer(STATES.float(), IDS, WEIGHTS) for layer in layers)
    assert relative_error(found, whole_layer(RANKS, *INPUTS, limit or torch.inf)) < 3e-6


def test_ignores_the_defaults_that_an_engine_sets_while_it_builds_a_model(folder):
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.inference_mode():
            experts = TPRankEXL3Experts(folder, LAYER, 2, "cpu", out_dtype=torch.float32)
        found = experts(*INPUTS)
    finally:
        torch.set_default_dtype(torch.float32)
    assert relative_error(found, whole_layer(RANKS[2:3], *INPUTS)) < 3e-6


def test_zero_tokens(folder):
    out = TPRankEXL3Experts(folder, LAYER, 0, "cpu", out_dtype=torch.bfloat16)(*(t[:0] for t in INPUTS))
    assert (out.shape, out.dtype) == ((0, 256), torch.bfloat16)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((STATES[:, :128], IDS, WEIGHTS), r"hidden_states has shape \[9, 128\], expected \[tokens, 256\]"),
        ((STATES[0], IDS, WEIGHTS), "hidden_states has shape"),
        ((STATES, IDS[:4], WEIGHTS[:4]), r"top_k_index has shape \[4, 3\], expected \[9, top_k\]"),
        ((STATES, IDS, WEIGHTS[:, :2]), "top_k_weights has shape"),
        ((STATES, WEIGHTS, IDS), "top_k_index is torch.float32"),
        ((STATES.int(), IDS, WEIGHTS), "hidden_states is torch.int32"),
        ((STATES, IDS.to("meta"), WEIGHTS), "top_k_index is on meta"),
    ],
)
def test_refuses_routing_that_does_not_fit(folder, inputs, message):
    with pytest.raises(InputError, match=f"layer 3: {message}"):
        TPRankEXL3Experts(folder, LAYER, 0, "cpu")(*inputs)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layer": 2}, InputError, "layer 2 is out of range"),
        ({"tp_rank": 4}, InputError, "rank 4 is out of range"),
        ({"backend": "fast"}, InputError, "no expert backend 'fast'.*auto, .*reference"),
        ({"backend": "exllamav3"}, SparkfleetError, "exllamav3 cannot run: it needs a CUDA device"),
        ({"device": "gpu"}, InputError, "names no device"),
        ({"device": "cuda:99"}, SparkfleetError, "finds no device cuda:99"),
        ({"swiglu_limit": 0}, InputError, "positive"),
        ({"out_dtype": torch.int8}, InputError, "out_dtype"),
    ],
)
def test_refuses_bad_arguments(folder, options, error, message):
    with pytest.raises(error, match=message):
        TPRankEXL3Experts(folder, **{"layer": LAYER, "tp_rank": 0, "device": "cpu", **options})


def test_beside_an_index_the_tensors_give_k_whatever_the_bitmap_says(tmp_path):
    claimed = {str(expert): 4 if expert == 5 else k for expert, k in enumerate(MIXED)}
    bitmap = {"state": "PASS", "layers": {str(LAYER): {"expert_k": claimed}}}
    (write_layer(tmp_path, RANKS) / "tier_bitmap.json").write_text(json.dumps(bitmap))
    TPRankEXL3Experts(tmp_path, LAYER, 0, "cpu")
    (experts,) = open_artifact(tmp_path).experts(LAYER, 0)
    assert [expert.gate.k for expert in experts] == list(MIXED)


def test_unload_frees_the_weights(folder):
    experts = TPRankEXL3Experts(folder, LAYER, 0, "cpu")
    experts(*INPUTS)
    weights = weakref.ref(experts._slices[0].packed.trellis)
    experts.unload()
    experts.unload()
    assert weights() is None
    with pytest.raises(SparkfleetError, match="unloaded"):
        experts(*INPUTS)


def test_decoded_experts_stay_within_one_budget_for_all_layers(folder, monkeypatch):
    monkeypatch.setattr(reference, "_layers", weakref.WeakSet())
    monkeypatch.setattr(reference, "CACHE_BYTES", 1 << 20)
    layers = [TPRankEXL3Experts(folder, LAYER, rank, "cpu") for rank in range(2)]
    first = [layer(*INPUTS) for layer in layers]
    held = sum(m.nbytes for layer in layers for dense in layer._slices[0]._decoded.values() for m in dense)
    assert 0 < held <= 1 << 20
    assert all(torch.equal(layer(*INPUTS), out) for layer, out in zip(layers, first, strict=True))


def _rank(rank, folder, scratch):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=4)
    experts = TPRankEXL3Experts(folder, LAYER, rank, "cpu", dist.group.WORLD, torch.float32)
    experts(*(tensor[:0] for tensor in INPUTS))
    torch.save(experts(*INPUTS), scratch / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_process_group_gives_every_rank_the_sum(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # One import of torch serves all four.
    torch.multiprocessing.set_forkserver_preload(["torch"])
    torch.multiprocessing.start_processes(_rank, (folder, tmp_path), nprocs=4, start_method="forkserver")
    for rank in range(4):
        assert relative_error(torch.load(tmp_path / f"{rank}.pt"), whole_layer(RANKS, *INPUTS)) < 3e-6
