"""Official vLLM's default launch at other sizes than four, against one rank."""

import statistics
from functools import cache
from typing import NamedTuple

import pytest

from tests.gpu import launches, wide_margins
from tests.gpu.cluster import SHARING_THE_GPU, Cluster
from tests.gpu.questions import (
    ALLOWED_MOVE,
    TOKENS,
    accepted_drafts,
    answers_of,
    expected_drafts,
    moves,
    successors,
)

pytestmark = pytest.mark.gpu

# One rank holds all heads of each request's state.
LIMITS = [*SHARING_THE_GPU, "--kv-cache-memory-bytes", "2G", "--max-model-len", "8192"]


class Case(NamedTuple):
    tensor: int
    pipeline: int
    layout: str = "q4"
    mtp: str = "bf16"
    layers: int = 5


CASES = {
    "one": Case(1, 1),
    "pair": Case(2, 1),
    "unsliced_exl3_mtp": Case(2, 1, "unsliced", "exl3"),
    # Each stage needs a layer of full attention, which is every fourth.
    "three": Case(1, 3, layers=12),
    "five": Case(1, 5, layers=20),
    "six": Case(2, 3, layers=12),
    "seven": Case(1, 7, layers=28),
    "eight": Case(8, 1),
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def write(layout, mtp, layers):
        folder = tmp_path_factory.mktemp("model")
        return wide_margins.write(folder, layout=layout, mtp=mtp, layers=layers, real_heads=True)

    return write


@pytest.fixture(scope="module")
def yardsticks():
    """The answers of one rank without speed-ups, by model."""
    return {}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_answers_as_one_rank_does(tmp_path, model_of, yardsticks, case):
    model = model_of(case.layout, case.mtp, case.layers)
    default = [*launches.arguments(), *LIMITS]
    plain = [*launches.arguments(eight_bits=False, drafting=False), *LIMITS]
    # The clusters take turns, since 80 GB do not hold a deep model twice.
    if model not in yardsticks:
        with Cluster(tmp_path / "lone", model, plain, tensor=1) as lone:
            lone.wait_until_serving()
            yardsticks[model] = answers_of(lone)
    with Cluster(tmp_path / "default", model, default, case.tensor, case.pipeline) as cluster:
        cluster.wait_until_serving()
        answers = answers_of(cluster)
        accepted = accepted_drafts(cluster)
        drafted = sum(cluster.counter("spec_decode_num_draft_tokens"))
        log = cluster.log()

    moved = moves(answers, yardsticks[model])
    print(f"{case}: {len(moved)} logprobs moved by {statistics.mean(moved):.3f}; accepted {accepted}")
    for (last_token, choice), (_, usual) in zip(answers, yardsticks[model], strict=True):
        assert usual["token_ids"] == successors(last_token, TOKENS), "the test model's margin is too small"
        assert choice["token_ids"] == usual["token_ids"]
    assert len(moved) > 3 * TOKENS * len(answers)
    assert statistics.mean(moved) < ALLOWED_MOVE
    assert "The 8-bit layers run on" in log
    assert drafted > 0
    # Random EXL3 experts know no successors.
    if case.mtp == "bf16":
        assert accepted == expected_drafts()
