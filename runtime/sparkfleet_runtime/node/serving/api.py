"""The endpoint, as its own node reaches it."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from ipaddress import ip_address
from pathlib import Path
from typing import Any, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import RUN, Layout
from sparkfleet_runtime.node.state import Answer, Launch

DRAIN_FILE = RUN / "draining"
_PROMPTS = ("The capital of France is", "1, 2, 3, 4, 5, 6,", "def fibonacci(n):\n    if n <")
_GREEDY = {"temperature": 0, "ignore_eos": True}
# The cache's usage is the one of these that moves during a long prefill.
_PROGRESS = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total", "vllm:kv_cache_usage_perc")


class Speed(TypedDict):
    first_token_seconds: float
    tokens_per_second: float | None


def key_file(layout: Layout) -> Path:
    return layout.secrets / "api-key"


def is_public(launch: Launch) -> bool:
    return not ip_address(launch["api_host"]).is_loopback


def guard_variables(layout: Layout, launch: Launch) -> dict[str, str]:
    return {
        "SPARKFLEET_KEY_FILE": str(key_file(layout)),
        "SPARKFLEET_KEY_REQUIRED": str(int(is_public(launch))),
        "SPARKFLEET_DRAIN_FILE": str(DRAIN_FILE),
    }


def complete(layout: Layout, launch: Launch, timeout: float) -> None:
    _completion(layout, launch, timeout, prompt=_PROMPTS[0], max_tokens=1)


def warm_up(layout: Layout, launch: Launch, timeout: float) -> None:
    """Decode, a batch and a long prefill each compile kernels of their own."""
    with _request(layout, launch, "/v1/models", 10) as response:
        context = json.load(response)["data"][0]["max_model_len"]
    _completion(layout, launch, timeout, prompt=list(_PROMPTS), max_tokens=2)
    _completion(layout, launch, timeout, prompt=[1] * min(4096, context // 4), max_tokens=2)


def answers(layout: Layout, launch: Launch, timeout: float) -> list[Answer]:
    options = {"max_tokens": 4, "logprobs": 5, "return_tokens_as_token_ids": True}
    choices = [_completion(layout, launch, timeout, prompt=prompt, **options) for prompt in _PROMPTS]
    return [choice["logprobs"]["top_logprobs"] for choice in choices]


def speed(layout: Layout, launch: Launch, timeout: float) -> Speed:
    tokens = 16
    body = {"model": launch["served_name"], "prompt": _PROMPTS[1], "max_tokens": tokens, "stream": True}
    start = time.monotonic()
    with _request(layout, launch, "/v1/completions", timeout, body | _GREEDY) as response:
        events = [
            (time.monotonic(), json.loads(line[5:])) for line in response if line.startswith(b"data: {")
        ]
    if not events or any("choices" not in event for _, event in events):
        raise SparkfleetError(f"a streamed completion failed: {events[-1][1] if events else 'no tokens'}")
    first, last = events[0][0], events[-1][0]
    rate = (tokens - 1) / (last - first) if last > first else None
    return Speed(first_token_seconds=first - start, tokens_per_second=rate)


def progress_marks(layout: Layout, launch: Launch, timeout: float) -> list[str]:
    """These change with every step that the engine takes."""
    with _request(layout, launch, "/metrics", timeout) as response:
        return [line for line in response.read().decode().splitlines() if line.startswith(_PROGRESS)]


def drain(layout: Layout, launch: Launch, limit: float) -> int:
    """Turns new requests away, and waits for the running ones. Returns how many outlasted the limit."""
    deadline = time.monotonic() + limit
    while True:
        DRAIN_FILE.touch()
        try:
            with _request(layout, launch, "/sparkfleet/requests", 5) as response:
                running: int = json.load(response)["running"]
        except SparkfleetError:
            return 0  # nothing is being served
        if not running or time.monotonic() > deadline:
            return running
        time.sleep(0.1)


def _completion(layout: Layout, launch: Launch, timeout: float, **fields: object) -> dict[str, Any]:
    body = {"model": launch["served_name"], **_GREEDY, **fields}
    with _request(layout, launch, "/v1/completions", timeout, body) as response:
        reply = json.load(response)
        # Not the text: a token may decode to none.
        if reply["usage"]["completion_tokens"] < 1:
            raise SparkfleetError("a completion came back with no tokens")
        choice: dict[str, Any] = reply["choices"][0]
    return choice


@contextmanager
def _request(
    layout: Layout, launch: Launch, path: str, timeout: float, body: object = None
) -> Iterator[HTTPResponse]:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(launch["api_host"], launch["api_host"])
    headers = {"Content-Type": b"application/json"}
    if key := files.read(key_file(layout)):
        headers["Authorization"] = f"Bearer {key}".encode()
    try:
        with closing(HTTPConnection(host, launch["api_port"], timeout)) as connection:
            data = None if body is None else json.dumps(body).encode()
            connection.request("POST" if data else "GET", path, data, headers)
            response = connection.getresponse()
            if response.status != 200:
                detail = response.read(300).decode(errors="replace")
                raise SparkfleetError(f"{path} answered {response.status}: {detail}")
            yield response
    except (OSError, HTTPException) as error:
        raise SparkfleetError(f"{path} did not answer: {error}") from None
    except (ValueError, LookupError, TypeError) as error:
        raise SparkfleetError(f"{path} gave an answer of an unknown form ({error!r})") from None
