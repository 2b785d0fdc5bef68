"""The check `engine`: this node's rank of `vllm serve`, on a small model with dummy weights."""

import subprocess
import time
from contextlib import suppress

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.builds.stamps import Outcome
from sparkfleet_runtime.node.checks.order import FOLDER, MODEL, Order
from sparkfleet_runtime.node.checks.probes import how_it_ended
from sparkfleet_runtime.node.checks.workload import judge
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import api
from sparkfleet_runtime.node.serving.client import NoAnswer
from sparkfleet_runtime.node.serving.launch import command, environment


def generate(layout: Layout, order: Order) -> Outcome:
    """Only rank 0 can pass. The others return when their engine ends, which is a failure."""
    launch, rank, started = order["launch"], order["rank"], time.monotonic()
    variables = environment(layout, launch, rank)
    variables["SPARKFLEET_DRAIN_FILE"] = str(FOLDER / "draining")  # the serving model's drain is not ours
    engine = subprocess.Popen(command(layout, launch, rank, MODEL), env=variables)
    while engine.poll() is None:
        if rank == 0:
            # There is no answer while the server starts, nor if it dies of a request.
            with suppress(NoAnswer):
                found = judge(api.server(layout, launch), order["workload"])
                text = f"a small model gave {found}, {time.monotonic() - started:.0f} s after its start"
                return Outcome(state="passed", text=text, backend=None)
        time.sleep(0.25)
    raise SparkfleetError(f"vLLM {how_it_ended(engine.returncode)}")
