"""Official vLLM on four ranks, through its API: the default launch against the one without speed-ups."""

import json
import random
import statistics

import pytest

from sparkfleet_runtime.node.serving import api
from tests.gpu import launches, wide_margins
from tests.gpu.cluster import Cluster
from tests.gpu.wide_margins import drafter_knows, successor

pytestmark = pytest.mark.gpu

SHARING_THE_GPU = ["--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", "1G"]
TOKENS = 12
# The lengths of prompts sent together. Graphs pad three and seven, and 2,500 rows take int8's long path.
BATCHES = [[5], [20, 21, 22], [30, 31, 32, 33, 34, 35, 36], [2500]]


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
    """For each prompt: its last token, the default launch's choice, and the plain one's."""
    prompts = [[prompt_of(length) for length in batch] for batch in BATCHES]
    default, plain = ([choice for batch in prompts for choice in ask(cluster, batch)] for cluster in clusters)
    last_tokens = [prompt[-1] for batch in prompts for prompt in batch]
    return list(zip(last_tokens, default, plain, strict=True))


def prompt_of(length):
    return random.Random(length).choices(range(wide_margins.TOKENS), k=length)


def ask(cluster, prompts, tokens=TOKENS):
    options = {"logprobs": 5, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return cluster.server.completions(300, prompt=prompts, max_tokens=tokens, **options)


def successors(token, count):
    return [token := successor(token) for _ in range(count)]


def test_the_default_launch_runs_fused_and_8_bits(clusters):
    default, plain = (cluster.log() for cluster in clusters)
    assert "run on the backend fused" in default
    assert "The 8-bit layers run on" in default
    assert "The 8-bit layers run on" not in plain


def test_drafting_and_8_bits_change_no_greedy_token(answers):
    for last_token, default, plain in answers:
        assert default["token_ids"] == plain["token_ids"] == successors(last_token, TOKENS)


def test_rejected_drafts_leave_no_trace_in_the_other_logprobs(answers):
    """The runners-up depend on the context, so a state that was not rolled back would move them."""
    moves = []
    for _, default, plain in answers:
        for new, old in zip(
            default["logprobs"]["top_logprobs"], plain["logprobs"]["top_logprobs"], strict=True
        ):
            runners_up = sorted(old, key=old.get)[:-1]
            moves += [abs(new[token] - old[token]) for token in runners_up if token in new]
    print(f"{len(moves)} logprobs moved by {statistics.mean(moves):.3f}, and at most by {max(moves):.3f}")
    assert len(moves) > 3 * TOKENS * len(answers)
    assert statistics.mean(moves) < 0.1


def test_a_lone_request_gets_two_drafts_and_keeps_those_that_the_drafter_knows(clusters):
    default, _ = clusters
    name, count = "spec_decode_num_accepted_tokens_per_pos", 30
    before = default.counter(name)
    (choice,) = ask(default, [prompt_of(9)], count)
    accepted = [after - earlier for after, earlier in zip(default.counter(name), before, strict=True)]

    tokens = successors(prompt_of(9)[-1], count + 2)
    expected, last = [0, 0], 0
    while last < count - 1:
        for position in (0, 1):
            if not drafter_knows(tokens[last]):
                break
            expected[position] += 1
            last += 1
        last += 1
    assert choice["token_ids"] == tokens[:count]
    assert accepted == expected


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
    # Imported late: of these tests, only this one needs the controller's libraries.
    pytest.importorskip("pyinfra")
    from sparkfleet.site import settings
    from sparkfleet_runtime.node.serving import logprobs

    new, old = (api.answers(cluster.layout, cluster.launch, 300) for cluster in clusters)
    assert logprobs.typical_distance(old, new) <= settings.Settings().logprob_tolerance
