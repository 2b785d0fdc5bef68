"""How far a check is, by its log on one node."""

import re
import time

from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.builds.stamps import ENGINE
from sparkfleet_runtime.node.checks import unit
from sparkfleet_runtime.node.gauge import duration
from sparkfleet_runtime.node.state import Launch

# What vLLM logs as it starts. A version that words it otherwise stays at an earlier stage.
_STAGES = {
    "joining the ranks": re.compile(r"Initializing a V1 LLM engine|world_size=\d"),
    "loading the model": re.compile(r"Starting to load model|Loading model from scratch"),
    "compiling and sizing the cache": re.compile(r"Model loading took|Dynamo bytecode|Compiling a graph"),
    "warming up": re.compile(r"KV cache size|Warming up model"),
    "capturing CUDA graphs": re.compile(r"Capturing .*CUDA graph"),
    "generating": re.compile(r"init engine .* took|Application startup complete"),
}


class Stage:
    def __init__(self, node: Node, check: str, launch: Launch) -> None:
        self._node = node
        self._check = check
        self._launch = launch
        self._start = time.monotonic()
        self._latest = "starting vLLM"

    def text(self) -> str:
        elapsed = duration(time.monotonic() - self._start)
        if self._check != ENGINE:
            return elapsed
        self._latest = stage_in(self._node.call(unit.excerpt, ENGINE, self._launch)) or self._latest
        return f"{self._latest}, {elapsed}"


def stage_in(log: str) -> str | None:
    for line in reversed(log.splitlines()):
        for stage, pattern in _STAGES.items():
            if pattern.search(line):
                return stage
    return None
