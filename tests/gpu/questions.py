"""What the tests ask a cluster that serves the model of wide_margins.py, and what they expect."""

import random

from tests.gpu import wide_margins
from tests.gpu.wide_margins import drafter_knows, successor

TOKENS = 12
# The mean of `moves` that is allowed: twice what 8 bits and rounding cause at twelve layers.
ALLOWED_MOVE = 0.07
# The lengths of prompts sent together. Graphs pad three and seven, and 2,500 rows take int8's long path.
_BATCHES = [[5], [20, 21, 22], [30, 31, 32, 33, 34, 35, 36], [2500]]
_LONE_PROMPT, _LONE_TOKENS = 9, 30


def prompt_of(length):
    return random.Random(length).choices(range(wide_margins.TOKENS), k=length)


def ask(cluster, prompts, tokens=TOKENS):
    options = {"logprobs": 5, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return cluster.server.completions(300, prompt=prompts, max_tokens=tokens, **options)


def successors(token, count):
    return [token := successor(token) for _ in range(count)]


def answers_of(cluster, batches=_BATCHES):
    """For each prompt, its last token and the cluster's choice."""
    answers = []
    for batch in batches:
        prompts = [prompt_of(length) for length in batch]
        for prompt, choice in zip(prompts, ask(cluster, prompts), strict=True):
            answers.append((prompt[-1], choice))
    return answers


def moves(answers, yardstick):
    """How far the runners-up's logprobs are apart. They depend on every layer, and on the context."""
    found = []
    for (_, choice), (_, usual) in zip(answers, yardstick, strict=True):
        steps = zip(choice["logprobs"]["top_logprobs"], usual["logprobs"]["top_logprobs"], strict=True)
        for new, old in steps:
            runners_up = sorted(old, key=old.get)[:-1]
            found += [abs(new[token] - old[token]) for token in runners_up if token in new]
    return found


def accepted_drafts(cluster):
    """How often the first and the second draft are accepted, for one request that runs alone."""
    name = "spec_decode_num_accepted_tokens_per_pos"
    before = cluster.counter(name)
    prompt = prompt_of(_LONE_PROMPT)
    (choice,) = ask(cluster, [prompt], _LONE_TOKENS)
    assert choice["token_ids"] == successors(prompt[-1], _LONE_TOKENS)
    return [after - earlier for after, earlier in zip(cluster.counter(name), before, strict=True)]


def expected_drafts():
    return drafts_kept(prompt_of(_LONE_PROMPT)[-1], _LONE_TOKENS)


def drafts_kept(last_of_prompt, answer_tokens):
    tokens = successors(last_of_prompt, answer_tokens + 2)
    expected, last = [0, 0], 0
    while last < answer_tokens - 1:
        for position in (0, 1):
            if not drafter_knows(tokens[last]):
                break
            expected[position] += 1
            last += 1
        last += 1
    return expected
