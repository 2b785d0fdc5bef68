"""The unit `sparkfleet-serve`: becomes `vllm serve` for this node's rank."""

import os
from pathlib import Path
from typing import NoReturn

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.artifacts import store
from sparkfleet_runtime.node.builds import stamps
from sparkfleet_runtime.node.fabric import environment as fabric
from sparkfleet_runtime.node.files import Disk
from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.machine import Machine, Network
from sparkfleet_runtime.node.process import SYSTEM_PATH
from sparkfleet_runtime.node.serving import api, report, staged, tls
from sparkfleet_runtime.node.serving.parts import real_machine
from sparkfleet_runtime.node.state import Deployment, Launch, Policy

_GUARD = "sparkfleet_runtime.plugin.guard.Guard"


def own_rank(network: Network, launch: Launch) -> int:
    for rank, address in enumerate(launch["addresses"]):
        if network.is_own(address):
            return rank
    raise SparkfleetError(
        f"this node has none of the cluster's addresses ({', '.join(launch['addresses'])}). "
        "Check the cable, or run deploys/serve.py if the addresses have changed."
    )


def wants_firewall(network: Network, policy: Policy) -> bool:
    """Whether this node has one."""
    return policy["firewall"] and not any(map(network.is_own, policy.get("unwalled", [])))


def command(layout: Layout, launch: Launch, rank: int, model: Path | None = None) -> list[str]:
    parallelism = state.parallelism(launch)
    flags: dict[str, object] = {
        "tensor-parallel-size": parallelism.tensor,
        "nnodes": len(launch["addresses"]),
        "node-rank": rank,
        "master-addr": launch["addresses"][0],
        "master-port": launch["master_port"],
        "distributed-executor-backend": "mp",
        "served-model-name": launch["served_name"],
    }
    if parallelism.pipeline > 1:
        flags["pipeline-parallel-size"] = parallelism.pipeline
    if rank == 0:
        flags |= {"port": launch["api_port"], "middleware": _GUARD}
    program = layout.release(launch["release"]) / "venv/bin/vllm"
    own = [f"--{name}={value}" for name, value in flags.items()] + ["--headless"] * (rank > 0)
    if rank == 0 and launch.get("tls"):
        own += tls.flags(layout)
    folder = model or layout.artifact(launch["artifact"])
    words = [str(program), "serve", str(folder), *own, *launch["args"]]
    if rank == 0:
        # Last, so that it wins: the guard goes by `api_host`, and a stored launch may have a stack's --host.
        words.append(f"--host={launch['api_host']}")
    return words


def environment(layout: Layout, launch: Launch, rank: int) -> dict[str, str]:
    """Returns every variable that the rank gets, since it inherits none."""
    launch = state.for_rank(launch, rank)
    variables = local_environment(layout, launch) | fabric.for_rank(layout, launch, rank) | launch["env"]
    return variables | guarding_environment(layout, launch)


def guarding_environment(layout: Layout, launch: Launch) -> dict[str, str]:
    """What wins over the lab's own variables."""
    # vLLM's other server runs no middleware, and so would not ask for the key.
    variables = api.guard_variables(layout, launch) | {"VLLM_USE_RUST_FRONTEND": "0"}
    return variables | tls.VARIABLES if launch.get("tls") else variables


def local_environment(layout: Layout, launch: Launch) -> dict[str, str]:
    """What does not depend on the network."""
    measured = {"SPARKFLEET_BACKEND": stamps.backend(layout, launch)}
    if tuning := stamps.tuning(layout, launch):
        measured["SPARKFLEET_TUNING"] = tuning
    return usual_environment(layout, launch) | measured | launch["env"]


def usual_environment(layout: Layout, launch: Launch) -> dict[str, str]:
    """What follows from the launch alone, so that the controller can tell it too."""
    cuda = [f"{launch['cuda_home']}/bin"] if launch["device"] == "cuda" else []
    return {
        "HOME": str(layout.cache),  # where Triton, FlashInfer, TileLang and the driver keep their kernels
        "USER": USER,
        "LANG": "C.UTF-8",
        "PATH": ":".join([str(layout.release(launch["release"]) / "venv/bin"), *cuda, SYSTEM_PATH]),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CACHE_ROOT": str(layout.cache / "vllm"),
        # These two would go to /tmp, which a restart empties.
        "TORCHINDUCTOR_CACHE_DIR": str(layout.cache / "inductor"),
        "CUTE_DSL_CACHE_DIR": str(layout.cache / "cute"),
        **({"CUDA_HOME": launch["cuda_home"]} if cuda else {}),
    }


def taken_up(layout: Layout, disk: Disk) -> tuple[Deployment, Policy] | None:
    """What this node's watchdog runs or is about to. A worker's own state cannot tell how a trial ended."""
    stored = state.read(layout, disk)
    deployment = state.find(stored, report.load(disk)["token"])
    if not deployment or stored["wanted"] == "stopped":
        return None
    return deployment, state.policy_for(stored, deployment)


def chosen(machine: Machine) -> Deployment:
    """What a rank that starts now is to run."""
    if not (found := taken_up(machine.layout, machine.disk)):
        raise SparkfleetError("the cluster is stopped. Run deploys/serve.py.")
    return found[0]


def main(layout: Layout, arguments: list[str]) -> NoReturn:
    machine = real_machine(layout)
    launch = chosen(machine)
    if missing := staged.lacking(layout, launch):
        raise SparkfleetError(f"{missing[0]}. Run deploys/serve.py, which repairs it.")
    rank = own_rank(machine.network, launch)
    words = command(layout, launch, rank)
    # Nothing serves just now, and on a Spark cached files count against the GPU's memory.
    for deployment in state.deployments(state.read(layout)):
        for artifact in state.artifacts(deployment):
            store.drop_page_cache(layout, artifact)
    os.chdir(layout.cache)
    os.execve(words[0], words, environment(layout, launch, rank))
