"""What every backend must do, at a small shape."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sparkfleet_runtime.experts.backends import BACKENDS
from sparkfleet_runtime.experts.samples import random_experts, random_inputs, relative_error
from tests.experts.devices import EVERYWHERE, bound, own_stream
from tests.experts.folders import BY_PROJECTION, MIXED, golden, golden_experts, whole_layer

pytestmark = pytest.mark.parametrize(("name", "device"), EVERYWHERE)
DECODE_AND_PREFILL = pytest.mark.parametrize("tokens", [5, 150])


def assert_right(name, packed, *inputs, limit=10.0):
    found = BACKENDS[name](packed, limit)(*inputs, torch.float32)
    # A tight clamp shrinks the result, but not the error of what passes it.
    allowed = bound(name) if limit >= 1 or name == "reference" else 3e-3
    assert relative_error(found, whole_layer([packed], *inputs, limit)) < allowed
    return found


@pytest.mark.parametrize("case", ["t1", "t5", "t48"])
def test_agrees_with_exllamav3s_outputs(name, device, case):
    inputs = [golden()[f"moe.{case}.{part}"].to(device) for part in ("x", "topk_ids", "topk_weights")]
    found = BACKENDS[name](golden_experts().to(device), 10.0)(*inputs, torch.float32).cpu()
    assert relative_error(found, golden()[f"moe.{case}.y"]) < 3e-3
    assert relative_error(found, golden()[f"moe.{case}.y_exact"]) < (3e-6 if name == "reference" else 2e-3)


@DECODE_AND_PREFILL
@pytest.mark.parametrize("limit", [0.25, 1.0, 3.0, math.inf])
def test_the_gate_is_clamped_before_silu(name, device, tokens, limit):
    packed = random_experts(256, 128, MIXED, device)
    assert_right(name, packed, *random_inputs(packed, tokens, 3), limit=limit)


@DECODE_AND_PREFILL
@pytest.mark.parametrize("k", [(3,) * 4, BY_PROJECTION, ((2, 2, 3), (3, 3, 4), (4, 4, 2), 2, 3)])
def test_k_may_be_uniform_or_differ_by_projection(name, device, tokens, k):
    packed = random_experts(384, 256, k, device)
    assert_right(name, packed, *random_inputs(packed, tokens, 3))


@DECODE_AND_PREFILL
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_takes_any_dtype_and_strides_and_leaves_its_inputs_alone(name, device, tokens, dtype):
    packed = random_experts(256, 128, MIXED, device)
    states, ids, weights = random_inputs(packed, tokens, 3)
    inputs = [t.T.contiguous().T for t in (states.to(dtype), ids.int(), weights.to(dtype))]
    before = [tensor.clone() for tensor in inputs]
    assert_right(name, packed, *inputs)
    assert all(map(torch.equal, inputs, before))


@DECODE_AND_PREFILL
def test_ids_that_name_no_expert_add_nothing(name, device, tokens):
    packed = random_experts(256, 128, MIXED, device)
    states, ids, weights = random_inputs(packed, tokens, 4)
    ids[0] = torch.tensor([-1, 8, 2**32 + 1, -(2**40)])
    ids[1::2, 1] = -1
    weights[ids == -1] = math.nan
    found = BACKENDS[name](packed, 10.0)(states, ids, weights, torch.float32)
    assert not found[0].any()
    assert relative_error(found, whole_layer([packed], states, ids, weights.nan_to_num())) < 3e-3


@pytest.mark.parametrize("tokens", [1, 16, 32, 64, 65, 700])
def test_every_slot_may_name_the_same_expert(name, device, tokens):
    packed = random_experts(256, 128, MIXED, device)
    states, ids, weights = random_inputs(packed, tokens, 8)
    assert_right(name, packed, states, ids.fill_(5), weights)


def test_a_result_outlives_the_next_call(name, device):
    packed = random_experts(256, 128, MIXED, device)
    compute = BACKENDS[name](packed, 10.0)
    first = compute(*random_inputs(packed, 4, 2), torch.float32)
    kept = first.clone()
    compute(*random_inputs(packed, 4, 2, seed=1), torch.float32)
    assert torch.equal(first, kept)


@DECODE_AND_PREFILL
@pytest.mark.parametrize("limit", [10.0, math.inf])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_states_beyond_fp16_do_not_overflow(name, device, tokens, limit, dtype):
    packed = random_experts(256, 128, MIXED, device)
    states, ids, weights = random_inputs(packed, tokens, 3)
    states = states.to(dtype)
    states[0] *= 1e5
    states[1] *= 1e12
    states[2, 7] = -3e6
    found = BACKENDS[name](packed, limit)(states, ids, weights, torch.float32)
    expected = whole_layer([packed], states, ids, weights, limit)
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors[3:].max() < 6e-3
    # A clamp turns such rows into signs, and rounding may flip one of them.
    assert errors[:3].max() < (0.3 if limit == 10 else 2e-2 if name == "exllamav3" else 3e-3)


@DECODE_AND_PREFILL
def test_layers_may_be_called_from_several_threads_and_streams_at_once(name, device, tokens):
    layers = [random_experts(256, 128, MIXED, device, seed) for seed in range(2)]
    computes = [BACKENDS[name](packed, 10.0) for packed in layers]
    inputs = [random_inputs(layers[0], tokens, 3, seed=seed) for seed in range(4)]

    def call_often(index):
        with own_stream(device):
            return [computes[index % 2](*inputs[index], torch.float32) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call_often, range(4)))
    for index, found in enumerate(results):
        expected = whole_layer([layers[index % 2]], *inputs[index])
        assert all(relative_error(each, expected) < bound(name) for each in found)
