"""How rows of any size are brought into fp16."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from sparkfleet_runtime.experts import dense_weight
from sparkfleet_runtime.experts.backends import library, linear
from sparkfleet_runtime.experts.backends.ranges import Ceiling, as_half
from sparkfleet_runtime.experts.samples import random_experts, random_inputs, relative_error
from tests.experts.folders import whole_layer

PACKED = random_experts(512, 512, (3,))
STATES, IDS, WEIGHTS = random_inputs(PACKED, 16, top_k=1)


def in_half(states, limit):
    """The expert, rounded to fp16 at each step as exllamav3's kernels do."""
    gate, up, down = (dense_weight(*PACKED.projection(0, projection)) for projection in range(3))
    gated, raised = ((states.half().float() @ matrix).half() for matrix in (gate, up))
    inner = torch.nn.functional.silu(gated.clamp(max=limit)) * raised.clamp(-limit, limit)
    return inner.float() @ down


@pytest.mark.parametrize("size", [0, 1e-30, 1e-6, 1, 1e5, 1e37])
def test_bf16_rows_pass_through_fp16_whole(size):
    rows = (STATES.float() * size).bfloat16()
    halves, factors = as_half(rows)
    assert halves.dtype == torch.float16
    assert torch.equal(halves * factors, rows.float())


def test_a_nan_stays_in_its_row():
    rows = STATES.clone()
    rows[0, 0] = torch.nan
    halves, factors = as_half(rows)
    assert halves[0, 0].isnan()
    assert torch.equal((halves * factors)[1:], rows[1:].float())


@pytest.mark.parametrize("limit", [10.0, math.inf])
def test_the_ceiling_leaves_ordinary_rows_alone(limit):
    states, factors = Ceiling(PACKED, limit).lower(STATES * 4)
    assert torch.equal(states, STATES * 4)
    assert (factors == 1).all()


@pytest.mark.parametrize(("limit", "allowed"), [(10.0, 0.1), (math.inf, 0.02)])
@pytest.mark.parametrize("size", [1e5, 1e12])
def test_the_ceiling_keeps_huge_rows_from_overflowing(limit, allowed, size):
    huge, ceiling = STATES.bfloat16() * size, Ceiling(PACKED, limit)
    assert not in_half(huge, limit).isfinite().any()
    states, factors = ceiling.lower(huge)
    found = ceiling.restore(in_half(states, limit), factors)
    assert relative_error(found, whole_layer([PACKED], huge, IDS, WEIGHTS, limit)) < allowed


class HalfLinear:
    """Stands for exllamav3's LinearEXL3, which needs a GPU: fp16 in, fp16 out."""

    def __init__(self, trellis, suh, svh, **others):
        self.weight = dense_weight(trellis, suh, svh)

    def forward(self, rows, params):
        assert rows.dtype == torch.float16
        return (rows.float() @ self.weight).half()


@pytest.mark.parametrize("size", [1e-6, 1, 1e5, 1e12])
def test_the_per_expert_loop_takes_rows_of_any_size(monkeypatch, size):
    monkeypatch.setattr(library, "exllamav3", lambda module: SimpleNamespace(LinearEXL3=HalfLinear))
    monkeypatch.setattr(linear, "turn", nullcontext)
    inputs = (STATES.bfloat16() * size, IDS, WEIGHTS)
    found = linear.Linear(PACKED, math.inf)(*inputs, torch.float32)
    assert relative_error(found, whole_layer([PACKED], *inputs, math.inf)) < 1e-3
