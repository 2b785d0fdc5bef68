"""The fused backend's edges, on a GPU. test_backends.py and test_real_shape.py cover it too."""

import pytest
import torch

from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.experts.backends.fused import Fused
from sparkfleet_runtime.experts.backends.reference import Reference
from sparkfleet_runtime.experts.check import STAIRCASES
from sparkfleet_runtime.experts.samples import random_experts, random_inputs, relative_error, staircase_inputs
from tests.experts.devices import CUDA, FUSED
from tests.experts.folders import BY_PROJECTION, REAL_K

pytestmark = [*CUDA, FUSED]
EACH_GEAR = pytest.mark.parametrize("tokens", [1, 4, 20, 64, 200, 512, 1000, 2400])


class Layer:
    def __init__(self, hidden, width, k):
        self.packed = random_experts(hidden, width, k, "cuda")
        self.fused, self.exact = Fused(self.packed, 10.0), Reference(self.packed, 10.0, torch.float64)

    def assert_right(self, *inputs, out_dtype=torch.float32):
        self.fused._scratch.buffers["products"].fill_(torch.nan)  # what an earlier call left must not count
        self.fused._scratch.buffers["inner"].fill_(torch.nan)
        found, expected = self.fused(*inputs, out_dtype), self.exact(*inputs, torch.float64)
        assert relative_error(found, expected) < 2e-3
        assert ((found - expected).norm(dim=1) <= 6e-3 * expected.norm(dim=1)).all()


@pytest.fixture(scope="module")
def small():
    return Layer(256, 128, (2, 3, 4) * 96)


@pytest.fixture(scope="module")
def real():
    return Layer(4096, 512, REAL_K)


@pytest.mark.parametrize("tokens", STAIRCASES)
def test_every_inner_loop(small, tokens):
    small.assert_right(*staircase_inputs(small.packed, tokens))


@pytest.mark.slow
@EACH_GEAR
def test_every_number_of_rows_on_an_expert(small, tokens):
    states, ids, weights = random_inputs(small.packed, tokens)
    slots = torch.randperm(ids.numel(), device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    for rows in range(1, min(ids.numel(), 265) + 1):
        ids.fill_(-1).view(-1)[slots[:rows]] = rows % 3
        small.assert_right(states, ids, weights)


@pytest.mark.parametrize("edge", [2, 4, 36, 72, 288, 576, 2304, 4096, 8192])
def test_token_counts_around_a_change_of_plan(small, edge):
    for tokens in (edge - 1, edge, edge + 1):
        small.assert_right(*random_inputs(small.packed, tokens, skew=1))


@pytest.mark.parametrize("k", [2, 3, 4])
@pytest.mark.parametrize("tokens", [1, 7, 300])
def test_a_layer_of_one_k(k, tokens):
    layer = Layer(1024, 512, (k,) * 16)
    layer.assert_right(*random_inputs(layer.packed, tokens))


@pytest.mark.parametrize(("hidden", "width"), [(128, 128), (1152, 384), (640, 640), (4224, 128), (256, 2176)])
def test_other_multiples_of_128(hidden, width):
    layer = Layer(hidden, width, BY_PROJECTION * 3)
    for tokens in (1, 3, 6, 20, 40, 150, 4000):
        layer.assert_right(*random_inputs(layer.packed, tokens, skew=1))


@pytest.mark.parametrize("top_k", [1, 3, 9, 40])
def test_any_top_k(small, top_k):
    for tokens in (1, 3, 50):
        small.assert_right(*random_inputs(small.packed, tokens, top_k))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 64, 4096])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_is_within_its_bound_in_the_models_dtype(real, tokens, dtype):
    states, ids, weights = random_inputs(real.packed, tokens, skew=1)
    real.assert_right(states.to(dtype), ids, weights, out_dtype=dtype)


@pytest.mark.slow
@EACH_GEAR
def test_gives_the_same_bits_every_time(real, tokens):
    inputs, other = (random_inputs(real.packed, tokens, skew=1, seed=seed) for seed in range(2))
    results = [real.fused(*each, torch.float32) for _ in range(10) for each in (inputs, other)]
    assert all(torch.equal(result, results[0]) for result in results[2::2])


@pytest.mark.parametrize("tokens", [2, 100])
def test_a_nan_stays_in_its_token(small, tokens):
    states, ids, weights = random_inputs(small.packed, tokens, skew=100)
    states[0, 5] = torch.nan
    found = small.fused(states, ids, weights, torch.float32)
    assert found[0].isnan().all()
    assert found[1:].isfinite().all()


def test_states_may_start_at_any_address(small):
    states, ids, weights = random_inputs(small.packed, 5)
    shifted = states.new_empty(states.numel() + 1)[1:].view_as(states).copy_(states)
    small.assert_right(shifted, ids, weights)


def test_refuses_a_k_that_it_cannot_decode():
    with pytest.raises(InputError, match="not K5"):
        Layer(128, 128, (2, 5))
