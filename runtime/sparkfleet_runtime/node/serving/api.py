"""The endpoint, as its own node reaches it."""

import json
import time
from ipaddress import ip_address
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import RUN, Layout
from sparkfleet_runtime.node.machine import Speed
from sparkfleet_runtime.node.serving import logprobs
from sparkfleet_runtime.node.serving.client import GREEDY, Server, is_finite
from sparkfleet_runtime.node.serving.exam import sitting
from sparkfleet_runtime.node.state import Answer, Exam, Finding, Launch

DRAIN_FILE = RUN / "draining"
KEY_LIST_VARIABLE = "SPARKFLEET_KEY_LIST"
_PROMPTS = ("The capital of France is", "1, 2, 3, 4, 5, 6,", "def fibonacci(n):\n    if n <")
# How often each prompt is in a batch, to measure the noise. CUDA graphs pad these sizes differently.
_COPIES = (1, 2, 3)
# A drafting engine takes several tokens in a step, and only its second step starts from verified drafts.
_DRAFTING_WARM_UP_TOKENS = 12
# The cache's usage is the one of these that moves during a long prefill.
_PROGRESS = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total", "vllm:kv_cache_usage_perc")


def key_file(layout: Layout) -> Path:
    """It holds the main key: the one that the node itself sends, and all that an older release reads."""
    return layout.secrets / "api-key"


def key_list_file(layout: Layout) -> Path:
    """It is there once a key has had a name, or has been withdrawn."""
    return layout.secrets / "api-keys.json"


def is_public(launch: Launch) -> bool:
    return not ip_address(launch["api_host"]).is_loopback


def guard_variables(layout: Layout, launch: Launch) -> dict[str, str]:
    return {
        "SPARKFLEET_KEY_FILE": str(key_file(layout)),
        KEY_LIST_VARIABLE: str(key_list_file(layout)),
        "SPARKFLEET_KEY_REQUIRED": str(int(is_public(launch))),
        "SPARKFLEET_DRAIN_FILE": str(DRAIN_FILE),
    }


def server(layout: Layout, launch: Launch) -> Server:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(launch["api_host"], launch["api_host"])
    key = files.read(key_file(layout))
    return Server(host, launch["api_port"], launch["served_name"], key, launch.get("tls", False))


def complete(layout: Layout, launch: Launch, timeout: float) -> None:
    server(layout, launch).completions(timeout, prompt=_PROMPTS[0], max_tokens=1)


def warm_up(layout: Layout, launch: Launch, timeout: float) -> None:
    """A batch, a long prefill and a lone request's decoding each compile kernels of their own."""
    engine = server(layout, launch)
    context = engine.context(10)
    drafting = engine.metrics(10, ("vllm:spec_decode_",))
    tokens = _DRAFTING_WARM_UP_TOKENS if drafting else 2
    engine.completions(timeout, prompt=list(_PROMPTS), max_tokens=tokens)
    engine.completions(timeout, prompt=[1] * min(4096, context // 4), max_tokens=tokens)


def answers(layout: Layout, launch: Launch, timeout: float) -> list[Answer]:
    """Each prompt is sent alone."""
    engine = server(layout, launch)
    return [_answers_in_a_batch(engine, [prompt], timeout)[0] for prompt in _PROMPTS]


def noise(layout: Layout, launch: Launch, recorded: list[Answer], timeout: float) -> float:
    """How far this launch's logprobs move from its own answers, when asked again and in batches.

    Another batch takes other kernels and sums in another order, much as a sound new release does.
    """
    moves = [logprobs.distance(recorded, answers(layout, launch, timeout))]
    for copies in _COPIES:
        batched = _answers_in_a_batch(server(layout, launch), list(_PROMPTS) * copies, timeout)
        moves.append(logprobs.distance(recorded * copies, batched))
    return max(moves)


def _answers_in_a_batch(engine: Server, prompts: list[str], timeout: float) -> list[Answer]:
    options = {"max_tokens": 4, "logprobs": 5, "return_tokens_as_token_ids": True}
    found: list[Answer] = []
    for prompt, choice in zip(prompts, engine.completions(timeout, prompt=prompts, **options), strict=False):
        steps = choice["logprobs"]["top_logprobs"]
        if not all(any(map(is_finite, step.values())) for step in steps):
            raise SparkfleetError(f"the model answers {prompt!r} with NaN or infinite logprobs")
        found.append(steps)
    return found


def sit(layout: Layout, launch: Launch, exam: Exam, timeout: float) -> list[Finding]:
    return sitting.sit(server(layout, launch), exam, timeout)


def speed(layout: Layout, launch: Launch, timeout: float) -> Speed:
    body = {
        "model": launch["served_name"],
        # Prose, since nearly every draft of a list of numbers would be accepted.
        "prompt": _PROMPTS[0],
        "max_tokens": 16,
        "stream": True,
        # An event may hold several tokens, so each must say how many there are by then.
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    start = time.monotonic()
    arrivals: dict[int, float] = {}  # when each count of tokens was reached
    with server(layout, launch).request("/v1/completions", timeout, body | GREEDY) as response:
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line[5:])
            if "choices" not in event:
                raise SparkfleetError(f"a streamed completion failed: {event}")
            if count := event["usage"]["completion_tokens"]:
                arrivals.setdefault(count, time.monotonic() - start)
    if not arrivals:
        raise SparkfleetError("a streamed completion failed: no tokens")
    return speed_of(arrivals)


def speed_of(arrivals: dict[int, float]) -> Speed:
    """Works out the speed from the seconds after which each count of tokens was reached."""
    counts = sorted(arrivals)
    if len(counts) > 2:
        counts.pop()  # The limit on tokens may have cut the last step's accepted drafts short.
    first, last = counts[0], counts[-1]
    seconds = arrivals[last] - arrivals[first]
    rate = (last - first) / seconds if seconds > 0 else None
    return Speed(first_token_seconds=arrivals[first], tokens_per_second=rate)


def progress_marks(layout: Layout, launch: Launch, timeout: float) -> list[str]:
    """These change with every step that the engine takes."""
    return server(layout, launch).metrics(timeout, _PROGRESS)


def running_requests(layout: Layout, launch: Launch, timeout: float) -> int:
    with server(layout, launch).request("/sparkfleet/requests", timeout) as response:
        running: int = json.load(response)["running"]
    return running
