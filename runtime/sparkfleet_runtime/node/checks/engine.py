"""The check `engine`: this node's rank of `vllm serve`, on a small model with dummy weights."""

import json
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.checks.order import FOLDER, MODEL, Order
from sparkfleet_runtime.node.checks.probes import how_it_ended
from sparkfleet_runtime.node.checks.stamps import Outcome
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import api
from sparkfleet_runtime.node.serving.launch import command, environment

_TOKENS = 4


def generate(layout: Layout, order: Order) -> Outcome:
    """Only rank 0 can pass. The others return when their engine ends, which is a failure."""
    launch, rank, started = order["launch"], order["rank"], time.monotonic()
    variables = environment(layout, launch, rank)
    variables["SPARKFLEET_DRAIN_FILE"] = str(FOLDER / "draining")  # the serving model's drain is not ours
    engine = subprocess.Popen(command(layout, launch, rank, MODEL), env=variables)
    while engine.poll() is None:
        if rank == 0 and _completes(layout, order):
            text = (
                f"a small GLM generated {_TOKENS} tokens, {time.monotonic() - started:.0f} s after its start"
            )
            return Outcome(state="passed", text=text, backend=None)
        time.sleep(0.25)
    raise SparkfleetError(f"vLLM {how_it_ended(engine.returncode)}")


def request(model: str, prompt_tokens: int) -> dict[str, object]:
    prompt = [1 + position % 200 for position in range(prompt_tokens)]
    return {"model": model, "prompt": prompt, "max_tokens": _TOKENS, "temperature": 0, "ignore_eos": True}


def _completes(layout: Layout, order: Order) -> bool:
    """False while the server does not listen, or if it dies of the request."""
    launch = order["launch"]
    body = request(launch["served_name"], order["prompt_tokens"])
    headers = {"Content-Type": b"application/json"}
    if key := files.read(api.key_file(layout)):
        headers["Authorization"] = f"Bearer {key}".encode()
    try:
        with closing(HTTPConnection(launch["api_host"], launch["api_port"])) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body).encode(), headers)
            response = connection.getresponse()
            reply = response.read().decode(errors="replace")
    except (OSError, HTTPException):
        return False
    if response.status != 200 or json.loads(reply)["usage"]["completion_tokens"] != _TOKENS:
        raise SparkfleetError(f"a completion of {_TOKENS} tokens answered {response.status}: {reply[:300]}")
    return True
