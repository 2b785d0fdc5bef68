"""The glue around exllamav3's kernels is plain torch, so it is tested without a GPU too."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu

from sparkfleet_runtime.experts.backends.base import swiglu
from sparkfleet_runtime.experts.backends.tiers import Tables, Tiers
from sparkfleet_runtime.experts.packed import DOWN, UP
from sparkfleet_runtime.experts.samples import random_experts, relative_error
from tests.experts.folders import BY_PROJECTION


@settings(deadline=None)
@given(
    k=st.lists(st.integers(2, 4), min_size=1, max_size=6),
    ids=st.lists(st.integers(-2, 7), min_size=1, max_size=60),
    capacity=st.integers(1, 8),
)
def test_each_routed_row_lands_in_one_batch_of_its_expert(k, ids, capacity):
    tiers = Tiers(random_experts(128, 128, k))
    batches = tiers.batches(tiers.positions(torch.tensor([ids])), capacity)
    assert batches.rows.min() >= 0 and batches.rows.max() <= capacity
    seen = []
    for tier, rows, positions, slots in zip(tiers.all, *batches, strict=True):
        # As the kernel walks them: batch after batch, and never the last.
        experts = [tiers.order[p] for p in positions[:-1].repeat_interleave(rows[:-1])]
        assert all(tier.k == (k[expert],) * 3 for expert in experts)
        seen += zip(slots.tolist(), experts, strict=False)
    assert sorted(seen) == [(slot, expert) for slot, expert in enumerate(ids) if 0 <= expert < len(k)]


@pytest.mark.parametrize("limit", [0.1, 1.0, 10.0])
def test_rescaling_turns_the_kernels_clamp_into_ours(limit):
    packed = random_experts(128, 128, [2] * 8)
    tables = Tables(packed, list(range(8)), limit)
    gate, up = torch.randn(2, 8, 128, generator=torch.Generator().manual_seed(0)) * 2 * limit
    theirs = silu(gate).clamp(max=tables.limit) * (up * tables.up_svh).clamp(-tables.limit, tables.limit)
    ours = swiglu(gate, up * packed.svh(UP), limit)
    assert relative_error(theirs * tables.down_suh, ours * packed.suh(DOWN)) < 5e-4


def test_tables_point_at_each_positions_tensors():
    packed = random_experts(256, 128, BY_PROJECTION)
    order = Tiers(packed).order
    tables = Tables(packed, order, math.inf)
    assert tables.limit == 0
    for position, expert in enumerate(order):
        tensors = [tensor for p in range(3) for tensor in packed.projection(expert, p)]
        tensors[5], tensors[7] = tables.up_svh[expert], tables.down_suh[expert]
        assert tables.pointers[:, position].tolist() == [tensor.data_ptr() for tensor in tensors]
