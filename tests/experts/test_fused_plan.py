"""What the host decides for the fused kernels, which trust it."""

import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkfleet_runtime.experts.backends.fused import _kernels, _Scratch
from sparkfleet_runtime.experts.check import STAIRCASES
from sparkfleet_runtime.experts.fused.library import Call
from sparkfleet_runtime.experts.fused.plan import GEARS, PRODUCT_ENTRIES, SHAPES, most_slots, plan
from sparkfleet_runtime.experts.samples import random_experts, staircase_inputs

sizes = st.integers(1, 128).map(lambda blocks: 128 * blocks)
quick = settings(deadline=None, max_examples=200)


@quick
@given(st.data(), st.integers(1, 4096), sizes, sizes)
def test_launches_cover_the_matrices_within_the_scratch(data, experts, hidden, width):
    slots = data.draw(st.integers(1, most_slots(width)) | st.just(most_slots(width)))
    call, columns = Call(tokens=slots, top_k=1, experts=experts, hidden=hidden, width=width), []
    for symbol in _kernels(call):
        if symbol == "launch_combine":
            assert call.columns % 128 == 0
            assert slots * call.columns <= PRODUCT_ENTRIES
            columns += range(call.first_column, call.first_column + call.columns, 128)
    assert columns == list(range(0, hidden, 128))
    assert (call.splits - 1) * call.split_stages < hidden // 128 <= call.splits * call.split_stages
    assert slots * call.splits * 2 * width <= PRODUCT_ENTRIES
    assert call.batch_count <= slots


@quick
@given(st.lists(st.sampled_from([0, 1, 9, 17, 33, 65, 129]) | st.integers(0, 300), min_size=1).filter(sum))
def test_no_routing_has_more_batches_than_blocks(rows):
    chosen = plan(sum(rows), len(rows), 4096, 512)
    assert sum(math.ceil(count / (8 * chosen.gear.down.groups)) for count in rows) <= chosen.batch_count


def test_the_scratch_for_4096_tokens_is_under_256_mib():
    scratch = _Scratch(torch.device("meta"), 512)
    assert scratch.slots >= 4096 * 8
    assert sum(buffer.nbytes for buffer in scratch.buffers.values()) < 256 << 20


@pytest.mark.parametrize("gear", GEARS)
def test_only_large_shapes_are_asked_for_several_passes(gear):
    assert gear.passes == 1 or gear.down.groups >= 8


def test_the_nodes_check_reaches_every_inner_loop():
    packed, reached = random_experts(128, 128, (2, 3, 4) * 96), set()
    for tokens in STAIRCASES:
        ids = staircase_inputs(packed, tokens)[1]
        gear = plan(ids.numel(), 288, 128, 128).gear
        for expert, rows in Counter(ids[ids >= 0].tolist()).items():
            reached |= {(s, packed.k[expert][0], math.ceil(rows / 8)) for s in (gear.gate_up, gear.down)}
    assert reached >= {(s, k, groups + 1) for s in SHAPES for k in (2, 3, 4) for groups in range(s.groups)}
