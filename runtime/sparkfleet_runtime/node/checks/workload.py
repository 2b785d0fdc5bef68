"""What the check `engine` asks of a running server, and how it judges the answers."""

import json
from typing import Any, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.serving.client import Server, is_finite

# Enough steps that a batch's requests overlap, and that drafts are verified more than once.
TOKENS = 12
_DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
_TOKEN_IDS = 200  # that every vocabulary has


class Workload(TypedDict):
    batches: list[list[int]]  # the lengths of prompts that are sent together
    drafts: bool  # whether the engine must make some


def judge(server: Server, workload: Workload) -> str:
    """Returns what the server did, or raises a `SparkfleetError` that says what it got wrong."""
    for number, lengths in enumerate(workload["batches"]):
        body = request(server.model, lengths, number)
        with server.request("/v1/completions", None, body) as response:
            _judge_batch(json.load(response)["choices"], lengths)
    sizes = sorted({len(lengths) for lengths in workload["batches"]})
    text = f"finite logprobs in batches of {', '.join(map(str, sizes))}"
    if not workload["drafts"]:
        return text
    drafted = sum(float(line.split()[-1]) for line in server.metrics(None, (_DRAFTED,)))
    if not drafted:
        raise SparkfleetError("vLLM made no draft, by its own /metrics")
    return f"{text}, with {drafted:.0f} tokens drafted"


def request(model: str, lengths: list[int], number: int = 0) -> dict[str, object]:
    """Each prompt of a run starts differently, so that none is answered from the prefix cache."""
    prompts = []
    for row, length in enumerate(lengths):
        first = 37 * number + row
        prompts.append([1 + (first + position) % _TOKEN_IDS for position in range(length)])
    # The small model has no tokenizer that could name a token.
    logprobs = {"logprobs": 1, "return_tokens_as_token_ids": True}
    # Sampling has kernels of its own, also for verifying drafts, so every other batch samples.
    sampling = {"temperature": number % 2, "ignore_eos": True}
    return {"model": model, "prompt": prompts, "max_tokens": TOKENS, **sampling, **logprobs}


def _judge_batch(choices: list[dict[str, Any]], lengths: list[int]) -> None:
    batch = f"in a batch of {len(lengths)}"
    if len(choices) != len(lengths):
        raise SparkfleetError(f"{batch}, {len(choices)} prompts were answered")
    for choice, length in zip(choices, lengths, strict=True):
        logprobs = choice["logprobs"]["token_logprobs"]
        if len(logprobs) != TOKENS:
            raise SparkfleetError(f"{batch}, a prompt got {len(logprobs)} tokens and not {TOKENS}")
        if not all(map(is_finite, logprobs)):
            raise SparkfleetError(f"{batch}, a prompt of {length} tokens got a NaN or infinite logprob")
