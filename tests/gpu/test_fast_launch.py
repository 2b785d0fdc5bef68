"""Official vLLM on four ranks, through its API: the default launch against the one without speed-ups."""

import json
import statistics

import pytest

from sparkfleet_runtime.node.serving import api, logprobs
from tests.gpu import launches, wide_margins
from tests.gpu.cluster import SHARING_THE_GPU, Cluster
from tests.gpu.questions import (
    ALLOWED_MOVE,
    TOKENS,
    accepted_drafts,
    answers_of,
    ask,
    expected_drafts,
    moves,
    prompt_of,
    successors,
)

pytestmark = pytest.mark.gpu

# Beyond this, three times the noise would let almost any fault through.
ALLOWED_NOISE = 0.5


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clusters")
    model = wide_margins.write(folder / "model", real_heads=True)
    plain = launches.arguments(eight_bits=False, drafting=False)
    with (
        Cluster(folder / "default", model, [*launches.arguments(), *SHARING_THE_GPU]) as default,
        Cluster(folder / "plain", model, [*plain, *SHARING_THE_GPU]) as before,
    ):
        default.wait_until_serving()
        before.wait_until_serving()
        yield default, before


@pytest.fixture(scope="module")
def answers(clusters):
    """The default launch's, and the plain one's."""
    return [answers_of(cluster) for cluster in clusters]


def test_the_default_launch_runs_fused_and_8_bits(clusters):
    default, plain = (cluster.log() for cluster in clusters)
    assert "run on the backend fused" in default
    assert "The 8-bit layers run on" in default
    assert "The 8-bit layers run on" not in plain


def test_drafting_and_8_bits_change_no_greedy_token(answers):
    for (last_token, default), (_, plain) in zip(*answers, strict=True):
        assert default["token_ids"] == plain["token_ids"] == successors(last_token, TOKENS)


def test_rejected_drafts_leave_no_trace_in_the_other_logprobs(answers):
    """The runners-up depend on the context, so a state that was not rolled back would move them."""
    moved = moves(*answers)
    print(f"{len(moved)} logprobs moved by {statistics.mean(moved):.3f}, and at most by {max(moved):.3f}")
    assert len(moved) > 3 * TOKENS * len(answers[0])
    assert statistics.mean(moved) < ALLOWED_MOVE


def test_a_lone_request_gets_two_drafts_and_keeps_those_that_the_drafter_knows(clusters):
    default, _ = clusters
    assert accepted_drafts(default) == expected_drafts()


def test_a_batch_gets_one_draft_a_request(clusters):
    default, _ = clusters
    names = [f"spec_decode_num_{name}" for name in ("drafts", "draft_tokens", "accepted_tokens")]
    before = [sum(default.counter(name)) for name in names]
    ask(default, [prompt_of(length) for length in range(40, 47)], 24)
    rounds, drafted, accepted = (sum(default.counter(n)) - b for n, b in zip(names, before, strict=True))
    # The first request to arrive and the last to finish may be alone for a step or two.
    assert rounds <= drafted < 1.1 * rounds
    # The drafter knows five tokens in seven.
    assert 0.5 < accepted / drafted < 0.9


def test_a_deploys_own_requests_are_answered(clusters):
    default, _ = clusters
    api.warm_up(default.layout, default.launch, 300)
    assert api.speed(default.layout, default.launch, 300)["tokens_per_second"] > 0
    chat = {"model": "glm", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    with default.server.request("/v1/chat/completions", 300, chat | {"ignore_eos": True}) as response:
        assert json.load(response)["usage"]["completion_tokens"] == 4


def test_an_upgrade_to_the_default_launch_passes_its_proof(clusters):
    new, old = (api.answers(cluster.layout, cluster.launch, 300) for cluster in clusters)
    default, plain = clusters
    noise = api.noise(plain.layout, plain.launch, old, 300)
    with_drafts = api.noise(default.layout, default.launch, new, 300)
    print(f"Noise moved by {noise:.3g}, and by {with_drafts:.3g} in the default launch")
    assert with_drafts <= ALLOWED_NOISE
    assert logprobs.typical_distance(old, new) <= logprobs.tolerance_for(plain.launch, default.launch, noise)


def test_the_default_launch_takes_every_request_of_the_known_answers(clusters):
    """Random weights know none of them, so each part must end with the model's reply and not a refusal."""
    default, _ = clusters
    parts = [
        {"name": name, "ways": ["chat"], "excuse": "random"} for name in ("answers", "needle", "tool-call")
    ]
    exam = {"chat": {"max_tokens": 8, "reasoning_effort": "low"}, "parts": parts}
    answers, needle, call = (found["detail"] for found in api.sit(default.layout, default.launch, exam, 300))
    assert "0 of 5 right" in answers
    assert "asked for the code" in needle
    assert "found no call" in call
