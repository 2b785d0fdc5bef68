"""Real vLLM at TP4 on four bare hosts. The tests share one cluster, and each leaves it serving."""

import json
import re

import pytest

from sparkfleet.serving.proof import distance
from tests.plugin.dense import greedy
from tests.serving.fleet import HOSTS, Fleet, stack_with

PROMPT = list(range(40, 60))
NOTE = "MARK = 1\n"
# Compiles, and passes every check on the controller. Rank 2 alone dies of it.
FATAL = """\
import sys

if "--node-rank=2" in sys.argv:
    raise RuntimeError("this patch breaks rank 2")
"""


@pytest.fixture(scope="module")
def fleet(new_module_lab):
    fleet = Fleet(new_module_lab(wheels=True, model=True))
    fleet.first = fleet.deploy("serve", ask="\n").stdout
    return fleet


def test_the_endpoint_matches_transformers_on_the_decoded_model(fleet):
    assert "curl http://127.0.0.1:8000/v1/chat/completions" in fleet.first
    request = {"model": "glm-5.3-flash", "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 1}
    reply = fleet.request(request | {"return_token_ids": True, "ignore_eos": True}, timeout=300)
    tokens, logprobs = greedy(fleet.lab.variables["sparkfleet_model"], PROMPT, 8)
    assert reply["choices"][0]["token_ids"] == tokens
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-3)


def test_a_rerun_changes_nothing_and_ranks_are_unprivileged(fleet):
    pids = fleet.pids()
    assert "No changes." in fleet.deploy("serve").stdout
    assert fleet.pids() == pids
    for host, pid in zip(HOSTS, pids, strict=True):
        assert fleet.lab.on(host, f"stat -c %U /proc/{pid}").stdout == "sparkfleet\n"


def test_every_route_needs_the_key(fleet):
    schema = json.loads(fleet.lab.on("spark-1", "curl -sf http://127.0.0.1:8000/openapi.json").stdout)
    routes = [path for path, methods in schema["paths"].items() if "post" in methods]
    assert {"/invocations", "/v1/completions"} <= set(routes)
    fleet.deploy("serve", api_key="correct horse battery")
    for path in routes:
        curl = ["curl", "-gso/dev/null", "-w%{http_code}", "--json", "{}", f"http://127.0.0.1:8000{path}"]
        assert fleet.lab.on("spark-1", *curl).stdout == "401", path
    fleet.deploy("serve")
    assert fleet.request(timeout=60)


def test_a_killed_rank_is_healed_without_the_controller(fleet):
    pids = fleet.pids()
    fleet.lab.on("spark-3", "systemctl kill --signal=KILL sparkfleet-serve")
    fleet.await_restart(pids, timeout=900)
    assert fleet.request(timeout=60)


def test_an_upgrade_to_8_bits_is_proved_and_can_be_rolled_back(fleet, tmp_path):
    before = fleet.state()["current"]
    said = fleet.deploy("upgrade", stack=stack_with(tmp_path, NOTE), dense_bits=8).stdout
    moved = float(re.search(r"Logprobs are within (\S+) of", said)[1])
    assert moved > 1e-3, "the weights were not rounded"
    state = fleet.state()
    assert state["previous"]["release"] == before["release"] != state["current"]["release"]
    assert state["current"]["speedups"] == ["8 bits"]

    fleet.deploy("rollback")
    assert distance(before["answers"], fleet.state()["current"]["answers"]) < 1e-3


def test_a_patch_that_kills_the_engine_is_caught_early_or_else_undone(fleet, tmp_path):
    before, pids, stack = fleet.state()["current"], fleet.pids(), stack_with(tmp_path, FATAL)
    caught = fleet.deploy("upgrade", stack=stack, check=False)
    assert (caught.returncode, "this patch breaks rank 2" in caught.stdout) == (1, True)
    assert fleet.pids() == pids

    failed = fleet.deploy("upgrade", stack=stack, skip_checks=["engine"], check=False)
    assert failed.returncode == 1
    assert "spark-3's log:" in failed.stdout
    assert "this patch breaks rank 2" in failed.stdout
    assert f"went back to release {before['release']}" in failed.stdout
    assert [fleet.state(host)["current"] for host in HOSTS] == [before] * 4
    assert fleet.request(timeout=60)
