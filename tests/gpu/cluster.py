"""The ranks of `vllm serve` on one GPU, each with the command that a node's unit would run."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import api
from sparkfleet_runtime.node.serving.client import NoAnswer
from sparkfleet_runtime.node.serving.launch import command, local_environment
from tests.gpu import launches

SHARING_THE_GPU = ["--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", "1G"]
_START_SECONDS = 900
# NCCL refuses two ranks on one GPU unless it takes them for different hosts.
_AS_SEPARATE_HOSTS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "OMP_NUM_THREADS": "2",
}
# Compiling takes longer than the rest of a start, so all clusters and later runs share what it leaves.
_KEEPING_KERNELS = {
    "HOME": str(Path.home()),
    "VLLM_CACHE_ROOT": str(Path.home() / ".cache/vllm"),
    "TRITON_CACHE_DIR": str(Path.home() / ".triton/cache"),
    "TORCHINDUCTOR_CACHE_DIR": str(Path.home() / ".cache/vllm/inductor"),
}
# vLLM tells hosts apart by their shared memory.
_OWN_SHARED_MEMORY = [
    *("unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])),
    *("sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "sh"),
]


class Cluster(ExitStack):
    """Starts when made, so that several can start side by side, and stops at the end of its `with`."""

    def __init__(self, folder, model, arguments, tensor=4, pipeline=1):
        super().__init__()
        size = tensor * pipeline
        self.layout = Layout(folder)
        self.layout.cache.mkdir(parents=True)
        self.launch = {
            "release": "here",
            "device": "cuda",
            "cuda_home": os.environ.get("CUDA_HOME", "/usr/local/cuda"),
            "addresses": ["127.0.0.1"] * size,
            "pipeline": pipeline,
            "served_name": "glm",
            "api_host": "127.0.0.1",
            "api_port": _free_port(),
            "master_port": _free_port(),
            "backend": "fused",
            "args": [*arguments, *launches.as_on_a_spark()],
            "env": launches.variables(),
        }
        self.server = api.server(self.layout, self.launch)
        self._logs = [folder / f"rank-{rank}.log" for rank in range(size)]
        self._ranks = [self._start(model, rank) for rank in range(size)]

    def wait_until_serving(self):
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline and not self._has_failed():
            with suppress(NoAnswer), self.server.request("/health", 10):
                return
            time.sleep(0.5)
        raise AssertionError(f"The ranks did not start. {self._all_logs(each=4000)}")

    def log(self):
        return self._logs[0].read_text(errors="replace")

    def counter(self, name):
        """The values of one of vLLM's counters, in the order of its labels."""
        return [float(line.split()[-1]) for line in sorted(self.server.metrics(10, (f"vllm:{name}_total",)))]

    def _has_failed(self):
        ended = any(rank.poll() is not None for rank in self._ranks)
        return ended or re.search("WorkerProc (failed|hit an exception)", self._all_logs())

    def _all_logs(self, each=None):
        """The last `each` characters of every rank's log. In a pipeline, ranks fail in different ways."""
        texts = [log.read_text(errors="replace") for log in self._logs]
        return "\n".join(f"Rank {rank} logged:\n{text[-(each or 0) :]}" for rank, text in enumerate(texts))

    def _start(self, model, rank):
        _, *words = command(self.layout, self.launch, rank, model)
        variables = local_environment(self.layout, self.launch) | api.guard_variables(
            self.layout, self.launch
        )
        variables |= _AS_SEPARATE_HOSTS | {"NCCL_HOSTID": f"spark-{rank}"}
        variables |= _KEEPING_KERNELS
        with self._logs[rank].open("w") as log:
            process = subprocess.Popen(
                [*_OWN_SHARED_MEMORY, sys.executable, "-m", "vllm.entrypoints.cli.main", *words],
                env=variables,
                cwd=self.layout.cache,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(_kill, process)
        return process


def _kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
