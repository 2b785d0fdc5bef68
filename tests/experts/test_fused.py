"""The fused backend's edges, on a GPU. test_backends.py and test_real_shape.py cover it too."""

import math

import pytest
import torch

from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.experts.backends import fused
from sparkfleet_runtime.experts.backends.fused import Fused
from sparkfleet_runtime.experts.backends.reference import Reference
from sparkfleet_runtime.experts.check import STAIRCASES, judge
from sparkfleet_runtime.experts.fused.tuning import EVERY, VARIABLE, as_text, from_environment
from sparkfleet_runtime.experts.packed import GATE, UP
from sparkfleet_runtime.experts.samples import random_experts, random_inputs, relative_error, staircase_inputs
from tests.experts.devices import CUDA, FUSED
from tests.experts.folders import BY_PROJECTION, REAL_K

pytestmark = [*CUDA, FUSED]
EACH_GEAR = pytest.mark.parametrize("tokens", [1, 4, 20, 64, 200, 512, 1000, 2400])


@pytest.fixture(autouse=True)
def dirty_scratch(monkeypatch):
    """What an earlier call left must not count. These bytes are NaN in every float type."""
    allocate = fused._scratch
    monkeypatch.setattr(fused, "_scratch", lambda *arguments: allocate(*arguments).fill_(255))


class Layer:
    def __init__(self, hidden, width, k):
        self.packed = random_experts(hidden, width, k, "cuda")
        self.set_limit(10.0)

    def set_limit(self, limit):
        self.tuned = [Fused(self.packed, limit, tuning) for tuning in EVERY]
        self.fused, self.exact = self.tuned[0], Reference(self.packed, limit, torch.float64)

    def assert_right(self, *inputs, out_dtype=torch.float32):
        expected = self.exact(*inputs, torch.float64)
        for compute in self.tuned:
            found = compute(*inputs, out_dtype)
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


@pytest.mark.parametrize("edge", [2, 4, 36, 72, 288, 576, 2304, 3600, 4096, 8192])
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
    inputs[0][::50] *= 4000  # these rows make their blocks multiply a second time
    for compute in real.tuned:
        results = [compute(*each, torch.float32) for _ in range(10) for each in (inputs, other)]
        assert all(torch.equal(result, results[0]) for result in results[2::2])


@EACH_GEAR
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_states_beyond_fp16_are_exact_where_the_scales_bring_them_back(tokens, dtype):
    layer = Layer(1024, 384, (2, 3, 4) * 8)
    for projection in (GATE, UP):
        layer.packed.suh(projection).mul_(2**-8)
        layer.packed.svh(projection).mul_(2**-10)
    states, ids, weights = random_inputs(layer.packed, math.ceil(tokens / 12))
    layer.assert_right(states.to(dtype) * 2**18, ids, weights)


@EACH_GEAR
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_rows_of_any_size_may_share_a_call(tokens, dtype):
    layer = Layer(1024, 384, (2, 3, 4) * 8)
    layer.set_limit(math.inf)
    states, ids, weights = random_inputs(layer.packed, math.ceil(tokens / 12), skew=1)
    sizes = torch.tensor([1e6, 1, 1e-8, 0, 1e12, 1, 300], device="cuda").repeat(tokens)[: len(states), None]
    layer.assert_right((states * sizes).to(dtype), ids, weights)


@EACH_GEAR
def test_padding_reads_no_weights(tokens):
    layer = Layer(256, 128, (2, 3, 4) * 96)
    states, ids, weights = random_inputs(layer.packed, tokens)
    layer.fused._layer.trellis = None  # so that any read is a fault
    assert not layer.fused(states.fill_(torch.nan), ids.fill_(-1), weights, torch.float32).any()


@pytest.mark.parametrize("tokens", [4, 512, 4096])
def test_graphs_may_be_replayed_on_two_streams_at_once(real, tokens):
    inputs = [random_inputs(real.packed, tokens, seed=seed) for seed in range(2)]
    expected = [real.fused(*each, torch.float32) for each in inputs]
    graphs, found = [torch.cuda.CUDAGraph() for _ in inputs], []
    for graph, each in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            found.append(real.fused(*each, torch.float32))
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(10):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(map(torch.equal, found, expected))


@pytest.mark.slow
@pytest.mark.parametrize("widths", [[2048, 512], [1024, 512], [512], [256]], ids=str)
def test_the_check_finds_a_tuning_that_a_layer_takes_up(monkeypatch, widths):
    verdict = judge(Fused, torch.device("cuda"), widths)
    assert verdict.ok, verdict.reason
    assert "GB/s that this GPU's memory gives" in verdict.reason
    monkeypatch.setenv(VARIABLE, verdict.tuning)
    assert as_text({width: from_environment(width) for width in widths}) == verdict.tuning
    # Splits change the order of the sums, and so the last bits.
    monkeypatch.setenv(VARIABLE, as_text({128: EVERY[1]}))
    packed = random_experts(4096, 128, (2, 3, 4) * 4, "cuda")
    inputs = random_inputs(packed, 1)
    found, default, named = (Fused(packed, 10.0, t)(*inputs, torch.float32) for t in (None, *EVERY[:2]))
    assert torch.equal(found, named)
    assert not torch.equal(found, default)


@pytest.mark.parametrize("tokens", [2, 100, 2400])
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


def test_takes_widths_up_to_4096():
    layer = Layer(128, 4096, (2, 3, 4))
    for tokens in (1, 200):
        layer.assert_right(*random_inputs(layer.packed, tokens, top_k=2))
    with pytest.raises(InputError, match="4096 at most"):
        Layer(128, 4224, (2,))


def test_refuses_a_k_that_it_cannot_decode():
    with pytest.raises(InputError, match="not K5"):
        Layer(128, 128, (2, 5))
