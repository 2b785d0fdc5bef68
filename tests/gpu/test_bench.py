"""What rank 0 runs for bench.py, against official vLLM with drafting and 8 bits."""

import json
import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from sparkfleet.models.traffic import Traffic
from sparkfleet_runtime.node import files, process
from sparkfleet_runtime.node.bench import load, prompts, rounds, weights
from sparkfleet_runtime.node.serving import api
from tests.gpu import launches, wide_margins
from tests.gpu.cluster import SHARING_THE_GPU, Cluster
from tests.gpu.questions import ask, drafts_kept, prompt_of

pytestmark = pytest.mark.gpu

RANKS = 2
PROGRAM = (launches.PROJECT / "roles/sparkfleet/bench/program.py").read_text()
# The prompts fill more than one block of the prefix cache.
WORKLOAD = {"streams": [1, 4], "prompt_tokens": 9000, "answer_tokens": 32, "prompts": prompts.VERSION}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    model = wide_margins.write(folder / "artifacts/model", real_heads=True)
    arguments = [*launches.arguments(), *SHARING_THE_GPU, "--worker-extension-cls=tests.gpu.scales.Scales"]
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        # With these, the API lets a test call a method of the ranks.
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        patch.setenv("PYTHONPATH", str(launches.PROJECT), prepend=os.pathsep)
        started = stack.enter_context(Cluster(folder, model, arguments, tensor=RANKS))
        # This machine has no user of the service, and its own Python stands for the release's.
        patch.setattr(load, "IDENTITY", {})
        inherited = [f"{name}={os.environ.get(name, '')}" for name in ("PYTHONPATH", "LD_LIBRARY_PATH")]
        script = f'#!/bin/sh\nexec env {shlex.join([*inherited, sys.executable])} "$@"\n'
        files.write(started.layout.release("here") / "venv/bin/python", script, 0o755)
        started.wait_until_serving()
        files.write(api.key_file(started.layout), "correct horse battery")
        started.server = api.server(started.layout, started.launch)
        yield started


def has_cuda_context(folder):
    return "/dev/nvidia-uvm" in (folder / "maps").read_text()


def measure(cluster, **changes):
    return rounds.measure(cluster.layout, cluster.launch, WORKLOAD | changes, True, PROGRAM, 300)


@pytest.fixture(scope="module")
def measured(cluster):
    """The rounds, and the memory and the GPU's users whenever progress was shown."""
    seen = []

    def look(text):
        for folder in Path("/proc").glob("[0-9]*"):
            if PROGRAM in (files.read(folder / "cmdline") or ""):
                pages = int((folder / "statm").read_text().split()[1])
                seen.append((pages * os.sysconf("SC_PAGE_SIZE"), has_cuda_context(folder)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "listeners", [print, look])
        found = measure(cluster)
    print(*found, sep="\n")
    return found, seen


def test_a_lone_stream_accepts_exactly_the_drafts_that_the_drafter_knows(cluster, measured):
    (lone, _), _ = measured
    sent = prompts.build(cluster.server, lone["requests"], WORKLOAD["prompt_tokens"], True)
    assert {len(prompt) for prompt in sent} == {WORKLOAD["prompt_tokens"]}
    expected = sum(sum(drafts_kept(prompt[-1], WORKLOAD["answer_tokens"])) for prompt in sent)
    assert lone["drafts"]["accepted"] == expected > 0
    assert lone["drafts"]["proposed"] == 2 * lone["drafts"]["steps"]
    assert lone["batch"] == pytest.approx(1)


def test_several_streams_share_their_steps_and_get_fewer_drafts(measured):
    (_, several), _ = measured
    assert 1 < several["batch"] <= 4
    assert several["drafts"]["steps"] <= several["drafts"]["proposed"] < 2 * several["drafts"]["steps"]


def test_its_own_requests_are_not_taken_for_other_traffic(measured):
    found, _ = measured
    assert [figures["other_tokens"] for figures in found] == [0, 0]


def test_the_prefix_cache_spares_no_prompt_though_each_is_sent_again(cluster, measured):
    assert cluster.counter("prefix_cache_hits") == [0]
    for _ in range(2):
        ask(cluster, [prompt_of(WORKLOAD["prompt_tokens"])], 2)
    assert cluster.counter("prefix_cache_hits") > [0]


def test_the_benchmark_has_no_cuda_context_and_fits_the_memory_that_it_asks_for(measured):
    _, seen = measured
    most = max(size for size, _ in seen)
    print(f"The benchmark's process held {most / 2**30:.2f} GiB")
    assert most < rounds.NEEDED_MEMORY
    assert not any(has_context for _, has_context in seen)
    torch.ones(1, device="cuda")
    assert has_cuda_context(Path("/proc/self"))


def test_another_clients_request_is_noticed(cluster, monkeypatch):
    send = load.Load.send

    def beside_another(*arguments):
        ask(cluster, [prompt_of(100)], 10)
        return send(*arguments)

    monkeypatch.setattr(load.Load, "send", beside_another)
    (lone,) = measure(cluster, streams=[1], prompt_tokens=200, answer_tokens=8)
    assert lone["other_tokens"] == 110


def test_the_weights_of_the_estimate_are_those_that_a_rank_has_loaded(cluster):
    traffic = Traffic(weights.survey(cluster.layout, "model", RANKS), cluster.launch)
    with cluster.server.request("/collective_rpc", 60, {"method": "weight_bytes"}) as response:
        held = json.load(response)["results"][0]
    estimate = {
        "model": traffic.body.dense + traffic.head,
        "drafter": traffic.mtp.dense,
        "drafter's experts": traffic.mtp.experts,
    }
    print(f"Estimated {estimate}, and the rank holds {held}")
    assert estimate == pytest.approx(held, rel=0.05)
