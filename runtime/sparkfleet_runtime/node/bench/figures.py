"""The figures of one round, from vLLM's timings and the engine's counters."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from sparkfleet_runtime.errors import SparkfleetError

GENERATED = "vllm:generation_tokens_total"
_PROMPTED = "vllm:prompt_tokens_total"
_FINISHED = "vllm:request_success_total"
_PREEMPTED = "vllm:num_preemptions_total"
_DRAFTING_STEPS = "vllm:spec_decode_num_drafts_total"
_DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
COUNTERS = (GENERATED, _PROMPTED, _FINISHED, _PREEMPTED, _DRAFTING_STEPS, _DRAFTED, _ACCEPTED)
_PROBES_PROMPT = 32  # tokens, at most


class Drafts(TypedDict):
    steps: int  # of single requests, in which drafts were verified
    proposed: int
    accepted: int


class Round(TypedDict):
    streams: int
    requests: int
    seconds: float
    first_token_seconds: float  # the median
    slowest_first_token_seconds: float
    # These three count the time in which at least one answer was under way.
    tokens_per_second: float
    stream_tokens_per_second: float
    batch: float  # how many were, on average
    overall_tokens_per_second: float  # with the time for the prompts
    drafts: Drafts | None
    preemptions: int
    other_tokens: int  # that the engine read or wrote for other clients meanwhile


def totals(lines: Iterable[str]) -> Counter[str]:
    """Sums each counter of /metrics over its labels."""
    found: Counter[str] = Counter()
    for line in lines:
        name = line.split()[0].partition("{")[0]
        found[name] += int(float(line.split()[-1]))
    return found


def of_round(streams: int, result: Mapping[str, Any], counted: Counter[str]) -> Round:
    """`counted` is how far the counters moved during the round."""
    answers = []
    for start, wait, gaps in zip(result["start_times"], result["ttfts"], result["itls"], strict=True):
        answers.append((start + wait, start + wait + sum(gaps)))
    busy = _covered(answers)
    if not busy:
        raise SparkfleetError(
            "each answer came in one piece, so its speed cannot be told. "
            "Raise sparkfleet_bench_answer_tokens."
        )
    streaming = sum(end - start for start, end in answers)
    # An answer's first token comes from reading the prompt.
    decoded = result["total_output_tokens"] - len(answers)
    drafts = Drafts(steps=counted[_DRAFTING_STEPS], proposed=counted[_DRAFTED], accepted=counted[_ACCEPTED])
    return Round(
        streams=streams,
        requests=len(answers),
        seconds=result["duration"],
        first_token_seconds=statistics.median(result["ttfts"]),
        slowest_first_token_seconds=max(result["ttfts"]),
        tokens_per_second=decoded / busy,
        stream_tokens_per_second=decoded / streaming,
        batch=streaming / busy,
        overall_tokens_per_second=result["output_throughput"],
        drafts=drafts if drafts["proposed"] else None,
        preemptions=counted[_PREEMPTED],
        other_tokens=_other_tokens(result, counted),
    )


def _other_tokens(result: Mapping[str, Any], counted: Counter[str]) -> int:
    """The watchdog asks a quiet engine for a single token now and then, which is no traffic."""
    requests = counted[_FINISHED] - len(result["ttfts"])
    prompted: int = counted[_PROMPTED] - result["total_input_tokens"]
    generated: int = counted[GENERATED] - result["total_output_tokens"]
    if generated <= requests and prompted <= requests * _PROBES_PROMPT:
        return 0
    return max(0, prompted + generated)


def _covered(spans: list[tuple[float, float]]) -> float:
    """The time that lies within at least one of the spans."""
    seconds, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        seconds += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return seconds
