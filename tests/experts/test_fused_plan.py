"""What the host decides for the fused kernels, which trust it."""

import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.experts import timing
from sparkfleet_runtime.experts.backends.fused import _kernels
from sparkfleet_runtime.experts.check import STAIRCASES
from sparkfleet_runtime.experts.fused.library import Call
from sparkfleet_runtime.experts.fused.plan import (
    BANDS,
    SHAPES,
    Sizes,
    band_of,
    most_slots,
    plan,
    scratch_bytes,
)
from sparkfleet_runtime.experts.fused.tuning import DEFAULT, EVERY, VARIABLE, as_text, from_environment
from sparkfleet_runtime.experts.samples import random_experts, staircase_inputs

GEARS = list(dict.fromkeys(gear for band in BANDS for gear in band.gears))
gears = st.sampled_from(GEARS)
features = st.integers(1, 128).map(lambda blocks: 128 * blocks)
quick = settings(deadline=None, max_examples=200)


@quick
@given(st.data(), gears, st.integers(1, 4096), features, features)
def test_launches_cover_the_matrices_within_the_scratch(data, gear, experts, hidden, width):
    slots = data.draw(st.integers(1, most_slots(width)) | st.just(most_slots(width)))
    sizes = Sizes(slots, 1, experts, hidden, width)
    chosen, call, columns = plan(gear, sizes), Call(hidden=hidden), []
    scratch = scratch_bytes(chosen, sizes)
    for symbol in _kernels(call, chosen):
        if symbol == gear.down.symbol:
            assert call.columns % 128 == 0
            assert slots * call.columns <= (
                scratch["sums"] / 4 if gear.down.direct else scratch["products"] / 2
            )
            columns += range(call.first_column, call.first_column + call.columns, 128)
    assert columns == list(range(0, hidden, 128))
    assert (call.splits - 1) * call.split_stages < hidden // 128 <= call.splits * call.split_stages
    assert gear.down.direct or slots * call.splits * 2 * width <= scratch["products"] / 2
    assert call.batch_count <= slots


@quick
@given(
    gears,
    st.lists(st.sampled_from([0, 1, 9, 17, 33, 65, 129]) | st.integers(0, 300), min_size=1).filter(sum),
)
def test_no_routing_has_more_batches_than_blocks(gear, rows):
    chosen = plan(gear, Sizes(sum(rows), 1, len(rows), 4096, 512))
    assert sum(math.ceil(count / (8 * gear.down.groups)) for count in rows) <= chosen.batch_count


@pytest.mark.parametrize("tuning", EVERY)
@pytest.mark.parametrize(("width", "mib"), [(256, 150), (512, 150), (1024, 170), (2048, 220)])
def test_a_call_takes_no_more_scratch_than_the_manual_says(tuning, width, mib):
    for tokens in range(1, most_slots(width) // 8 + 1):
        sizes = Sizes(tokens, 8, 288, 4096, width)
        chosen = plan(tuning[band_of(sizes.slots, 288)], sizes)
        assert sum(scratch_bytes(chosen, sizes).values()) <= mib << 20


@pytest.mark.parametrize("gear", GEARS)
def test_gears_ask_only_what_their_shapes_can_do(gear):
    assert gear.passes == 1 or gear.down.groups >= 8
    assert gear.splits == 1 or not gear.gate_up.direct


def test_the_nodes_check_reaches_every_inner_loop():
    packed, reached = random_experts(128, 128, (2, 3, 4) * 96), set()
    for tokens in STAIRCASES:
        ids = staircase_inputs(packed, tokens)[1]
        shapes = {s for gear in BANDS[band_of(ids.numel(), 288)].gears for s in (gear.gate_up, gear.down)}
        for expert, rows in Counter(ids[ids >= 0].tolist()).items():
            reached |= {(shape, packed.k[expert][0], math.ceil(rows / 8)) for shape in shapes}
    assert reached >= {(s, k, groups + 1) for s in SHAPES for k in (2, 3, 4) for groups in range(s.groups)}


def test_the_nodes_check_times_every_band():
    assert 8 * max(timing.TOKENS) <= most_slots(2048)
    assert [band_of(8 * tokens, timing.EXPERTS) for tokens in timing.TOKENS] == list(range(len(BANDS)))


@pytest.mark.parametrize(("seconds", "kept"), [([1, 0.99, 2], 0), ([1, 0.9, 0.8], 2), ([1, 0.9, 1.1], 1)])
def test_only_a_clear_win_replaces_the_default(seconds, kept):
    assert timing.winner(seconds) == kept


def test_a_rate_counts_each_hit_expert_once_and_no_padding():
    packed = random_experts(256, 128, (2, 3, 4))
    weights, scales, states = 3 * 256 * 128 * (2 + 4) // 8, 2 * 3 * 2 * (256 + 128), 2 * 2 * 2 * 256
    assert timing.least_bytes(packed, torch.tensor([[0, 2], [2, -1]])) == weights + scales + states


@given(st.tuples(*(st.sampled_from(band.gears) for band in BANDS)))
def test_a_tuning_travels_as_text(tuning):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, as_text({512: tuning}))
        assert from_environment(512) == from_environment(1024) == tuning
        patch.setenv(VARIABLE, as_text({1024: tuning, 512: EVERY[1]}))
        assert [from_environment(width) for width in (1024, 512, 256)] == [tuning, EVERY[1], DEFAULT]


def test_an_empty_tuning_is_the_default(monkeypatch):
    monkeypatch.setenv(VARIABLE, " ")
    assert from_environment(512) == DEFAULT


@pytest.mark.parametrize(
    "text",
    ["wide", "0,0", "0,0,0,0,0,0,0,9", "0,0,0,0,0,0,0,-1", "0,0,0,0,0,0,0,0,0", "512:0", "a:0,0,0,0,0,0,0,0"],
)
def test_a_foreign_tuning_is_refused_with_the_remedy(monkeypatch, text):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(InputError, match=f"{VARIABLE} is '{text}'.*Unset it"):
        from_environment(512)
