"""A benchmark of the endpoint: a warm-up, and then one round for each number of streams."""

import time
from collections import Counter
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import process
from sparkfleet_runtime.node.bench import figures, load, prompts
from sparkfleet_runtime.node.bench.figures import Round
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import api
from sparkfleet_runtime.node.serving.client import Server
from sparkfleet_runtime.node.state import Launch
from sparkfleet_runtime.node.system import facts, gpu
from sparkfleet_runtime.wording import amount

# The benchmark's process holds torch and vLLM's Python.
NEEDED_MEMORY = 3 << 29
_WARM_UP_TOKENS = 8
_FEWEST_REQUESTS = 4
_ASKING_SECONDS = 60


class Workload(TypedDict):
    streams: list[int]
    prompt_tokens: int
    answer_tokens: int
    prompts: int  # their version


def requests_for(streams: int) -> int:
    return max(_FEWEST_REQUESTS, 2 * streams)


def name_streams(streams: int) -> str:
    return "1 stream" if streams == 1 else f"{streams} streams"


def context(layout: Layout, launch: Launch) -> int:
    return api.server(layout, launch).context(_ASKING_SECONDS)


def gpu_name(layout: Layout) -> str:
    return gpu.identify()["name"]


def measure(
    layout: Layout, launch: Launch, workload: Workload, chat: bool, program: str, patience: float
) -> list[Round]:
    """`program` is the text of what runs vLLM's benchmark. The engine may stand still for `patience` s."""
    available = facts.meminfo()["MemAvailable"]
    if available < NEEDED_MEMORY:
        raise SparkfleetError(
            f"vLLM's benchmark needs {amount(NEEDED_MEMORY)} of memory, and {amount(available)} are free "
            "beside the model. End other programs there, or serve with a smaller cache."
        )
    server = api.server(layout, launch)
    answer_tokens = workload["answer_tokens"]
    most = requests_for(max(workload["streams"]))
    process.progress("starting vLLM's benchmark")
    with load.started(layout, launch, server, program) as sender:
        texts = prompts.build(server, most, workload["prompt_tokens"], chat)
        rounds = []
        for streams in workload["streams"]:
            # A batch of a new size may compile kernels, which is no part of its speed.
            title = f"warming up for {name_streams(streams)}"
            watch = _Watch(layout, launch, title, streams * _WARM_UP_TOKENS, patience)
            sender.send(texts[:streams], _WARM_UP_TOKENS, streams, watch.tick)

            requests = requests_for(streams)
            watch = _Watch(layout, launch, name_streams(streams), requests * answer_tokens, patience)
            result = sender.send(texts[:requests], answer_tokens, streams, watch.tick)
            rounds.append(figures.of_round(streams, result, watch.counted()))
            process.progress(f"{name_streams(streams)}: done in {result['duration']:.0f} s")
    return rounds


class _Watch:
    """Follows the engine's counters through one round."""

    def __init__(self, layout: Layout, launch: Launch, title: str, tokens: int, patience: float) -> None:
        self._layout = layout
        self._launch = launch
        self._title = title
        self._tokens = tokens
        self._patience = patience
        self._before = _counters(api.server(layout, launch))
        self._marks: list[str] = []
        self._moved = time.monotonic()

    def counted(self) -> Counter[str]:
        """vLLM's benchmark reads the counters of drafts too, but without the key, and so gets none."""
        return _counters(api.server(self._layout, self._launch)) - self._before

    def tick(self) -> None:
        try:
            marks = api.progress_marks(self._layout, self._launch, _ASKING_SECONDS)
        except SparkfleetError as error:
            raise SparkfleetError(f"{error}. deploys/status.py tells how the cluster is.") from None
        if marks != self._marks:
            self._marks, self._moved = marks, time.monotonic()
        elif time.monotonic() - self._moved > self._patience:
            raise SparkfleetError(
                f"the engine has made no progress for {self._patience:.0f} s. deploys/status.py tells why."
            )
        generated = figures.totals(marks)[figures.GENERATED] - self._before[figures.GENERATED]
        process.progress(f"{self._title}: {min(generated, self._tokens):,} of {self._tokens:,} tokens")


def _counters(server: Server) -> Counter[str]:
    return figures.totals(server.metrics(_ASKING_SECONDS, figures.COUNTERS))
