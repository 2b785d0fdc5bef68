"""The checks that start no engine. Each runs a module of the release, and judges its answer."""

import json
import re
import subprocess
from typing import Any

from sparkfleet_runtime.artifact.ranks import DEFAULT_TENSOR_SIZE
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.builds.stamps import Outcome
from sparkfleet_runtime.node.checks.order import MODEL, Order
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving.launch import command, environment, local_environment

# Only NCCL's log tells which transport it took.
NCCL_LOG = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": "/dev/stdout"}
# A healthy twin carries about 98 Gb/s, and a link that has trained badly about 13.
_SLOW_GBITS = 40


def flags(layout: Layout, order: Order) -> Outcome:
    launch = state.for_rank(order["launch"], order["rank"])
    launch["args"] = []
    base = command(layout, launch, 0, MODEL)[1:]
    words = ["plugin.flags", json.dumps([base, order["flags"]])]
    verdict, _ = _ask(layout, order, words, local_environment(layout, launch))
    if verdict["refusals"]:
        raise SparkfleetError("vLLM refuses the launch:\n  " + "\n  ".join(verdict["refusals"]))
    return Outcome(state="passed", text=f"vLLM takes all {len(order['flags'])} flags", backend=None)


def backend(layout: Layout, order: Order) -> Outcome:
    launch = state.for_rank(order["launch"], order["rank"])
    words = ["experts", "check", "--json", f"--backend={launch['backend']}", f"--device={launch['device']}"]
    tensor = state.parallelism(launch).tensor
    # A release from before clusters of any size does not know the flag.
    if tensor != DEFAULT_TENSOR_SIZE:
        words.append(f"--tp-size={tensor}")
    verdict, _ = _ask(layout, order, words, local_environment(layout, launch))
    if not verdict["ok"]:
        raise SparkfleetError(verdict["reason"])
    if (launch["device"], launch["backend"], verdict["backend"]) == ("cuda", "auto", "reference"):
        raise SparkfleetError(f"only the reference passed, which is too slow to serve: {verdict['reason']}")
    return Outcome(
        state="passed", text=verdict["reason"], backend=verdict["backend"], tuning=verdict.get("tuning")
    )


def all_reduce(layout: Layout, order: Order) -> Outcome:
    launch, rank = order["launch"], order["rank"]
    addresses = launch["addresses"]
    words = ["all_reduce", launch["device"], addresses[0], launch["master_port"], rank, len(addresses)]
    result, log = _ask(layout, order, words, environment(layout, launch, rank) | NCCL_LOG)
    if not result["correct"]:
        raise SparkfleetError("the sum over the ranks came out wrong")
    speed = f"{result['microseconds']:,.0f} µs for one token's states, {result['gbits']:.1f} Gb/s in bulk"
    network = re.search(r"NCCL INFO Using network (\S+)", log)
    rdma = network[1].startswith("IB") if network else "NET/IB : Using" in log
    if launch["rdma"] and not rdma:
        raise SparkfleetError("NCCL did not use RDMA. Check any NCCL variable in sparkfleet_engine_env")
    # Beside a serving model the links are shared.
    if rdma and result["gbits"] < _SLOW_GBITS and not order["reserve"]:
        speed += ". That is SLOW: check the links' speed and MTU, then unplug the nodes' power for a minute"
    return Outcome(state="passed", text=f"over {'RDMA' if rdma else 'TCP'}, {speed}", backend=None)


def how_it_ended(code: int) -> str:
    return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"


def _ask(
    layout: Layout, order: Order, words: list[Any], variables: dict[str, str]
) -> tuple[dict[str, Any], str]:
    """The JSON object that the module printed, and all of its output."""
    module, *arguments = map(str, words)
    python = layout.release(order["launch"]["release"]) / "venv/bin/python"
    program = [str(python), "-m", f"sparkfleet_runtime.{module}", *arguments]
    log = ""
    with subprocess.Popen(program, env=variables, stdout=subprocess.PIPE, errors="replace") as child:
        for line in child.stdout or ():
            print(line, end="")
            log += line
    answers = re.findall(r'^\{".*\}', log, re.MULTILINE)
    if not answers:
        raise SparkfleetError(f"it {how_it_ended(child.returncode)}")
    return json.loads(answers[-1]), log
