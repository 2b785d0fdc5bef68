"""One, two, four and eight ranks, from both layouts, against the whole layer in float64."""

import pytest
import torch

from sparkfleet_runtime.artifact import check, open_artifact
from sparkfleet_runtime.artifact.ranks import TENSOR_SIZES, slice_widths
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.experts import TPRankEXL3Experts
from sparkfleet_runtime.experts.samples import random_experts, random_inputs, relative_error
from tests.experts.devices import EVERYWHERE, bound
from tests.experts.folders import BY_PROJECTION, LAYER, MIXED, whole_layer, write_layer

WIDTH = 1024
STORED = {
    "unsliced": [random_experts(256, WIDTH, BY_PROJECTION)],
    # Slices are quantised apart, so they need not agree on K.
    "sliced": [
        random_experts(256, WIDTH // 4, k, seed=seed)
        for seed, k in enumerate((MIXED, BY_PROJECTION, (4,) * 8, MIXED))
    ],
}
each_layout = pytest.mark.parametrize("layout", STORED)
each_size = pytest.mark.parametrize("size", TENSOR_SIZES)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {layout: write_layer(tmp_path_factory.mktemp(layout), STORED[layout]) for layout in STORED}


@pytest.fixture(scope="module")
def cases():
    """For each layout, the inputs and the whole layer's output. The limit of 1 bites."""
    states, ids, weights = random_inputs(STORED["sliced"][0], 9, top_k=3)
    ids[2, 1] = -1
    inputs = (states, ids, weights)
    return {layout: (inputs, whole_layer(slices, *inputs, 1.0)) for layout, slices in STORED.items()}


def ranks_of(folder, size, device="cpu", backend="auto"):
    return [
        TPRankEXL3Experts(folder, LAYER, rank, device, None, torch.float32, 1.0, backend, tp_size=size)
        for rank in range(size)
    ]


@each_layout
@each_size
@pytest.mark.parametrize(("name", "device"), EVERYWHERE)
def test_the_ranks_sum_to_the_whole_layer(folders, cases, layout, size, name, device):
    inputs, expected = cases[layout]
    on_device = [tensor.to(device) for tensor in inputs]
    found = sum(rank(*on_device) for rank in ranks_of(folders[layout], size, device, name))
    assert relative_error(found.cpu(), expected) < bound(name)


@each_layout
@each_size
def test_the_artifacts_check_counts_what_the_fullest_rank_holds(folders, layout, size):
    ranks = ranks_of(folders[layout], size)
    held = [sum(backend.packed.nbytes for backend in rank._slices) for rank in ranks]
    assert check(folders[layout]).rank_bytes_by_size[size] == max(held)


@each_size
def test_the_nodes_check_knows_every_width_that_a_rank_runs(folders, size):
    slices = [held for folder in folders.values() for held in open_artifact(folder).experts(LAYER, 0, size)]
    assert {held.width for held in slices} == set(slice_widths(WIDTH, size))


def test_a_width_that_suits_only_a_pair_serves_there(tmp_path):
    slices = [random_experts(128, 768, MIXED)]
    folder = write_layer(tmp_path, slices)
    assert check(folder).tensor_sizes == [1, 2]
    inputs = random_inputs(slices[0], 3, top_k=2)
    found = sum(rank(*inputs) for rank in ranks_of(folder, 2))
    assert relative_error(found, whole_layer(slices, *inputs, 1.0)) < bound("reference")
    with pytest.raises(InputError, match=r"width 768 cannot be cut for 4 ranks.* size of 1 or 2\."):
        TPRankEXL3Experts(folder, LAYER, 0, "cpu")


@pytest.mark.parametrize(
    ("rank", "size", "message"),
    [
        (0, 3, "for 3 ranks. Use a tensor-parallel size of 1, 2, 4 or 8"),
        (0, 0, "for 0 ranks"),
        (0, "2", "for '2' ranks"),
        (2, 2, "rank 2 is out of range: layer 3 has ranks 0 to 1"),
    ],
)
def test_refuses_other_sizes_and_ranks(folders, rank, size, message):
    with pytest.raises(InputError, match=message):
        TPRankEXL3Experts(folders["sliced"], LAYER, rank, "cpu", tp_size=size)
