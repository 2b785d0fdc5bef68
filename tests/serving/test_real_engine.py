"""Real vLLM at TP4 on four hosts that begin bare, with the tiny GLM and with GPT-2's pretrained weights."""

import json
import re

import pytest

from sparkfleet.sandbox import supplies
from sparkfleet_runtime.node.serving.logprobs import distance
from tests.plugin.dense import greedy
from tests.serving import pretrained
from tests.serving.fleet import HOSTS, Fleet, stack_with
from tests.serving.pretrained import FILES, GPT2

PROMPT = list(range(40, 60))
PROMPTS = ["The capital of France is", "Alan Turing theorized that computers would one day", "1, 2, 3, 4,"]
TOKENS = 16
# The first deploy runs these, and no patch here touches the kernels or the transport.
UNCHANGED = ["backend", "all-reduce"]
NOTE = "MARK = 1\n"
# Compiles, and passes every check on the controller. Rank 2 alone dies of it.
FATAL = """\
import sys

if "--node-rank=2" in sys.argv:
    raise RuntimeError("this patch breaks rank 2")
"""


class Served:
    """A model's first deploy, to hosts that are bare or stopped."""

    def __init__(self, fleet, settings, **options):
        self.fleet = fleet
        if any(fleet.pids()):
            fleet.deploy("stop")
        fleet.lab.variables = {}
        fleet.use(**settings)
        self.said = fleet.deploy("serve", **options).stdout
        self.variables = dict(fleet.lab.variables)
        self.launch = self._launch()

    def again(self):
        """Returns the fleet, serving as it did then. A start is dear, so ranks that do so already stay."""
        self.fleet.lab.variables = dict(self.variables)
        request = {"model": self.launch["served_name"], "prompt": "Hi", "max_tokens": 1}
        if self._launch() != self.launch or not self.fleet.request(request, timeout=60):
            self.fleet.deploy("serve")
        return self.fleet

    def _launch(self):
        state = self.fleet.state()
        running = state["trial"] or state["current"]
        return {part: running[part] for part in ("release", "artifact", "args", "served_name")}


@pytest.fixture(scope="module")
def hosts(new_module_lab):
    return Fleet(new_module_lab(wheels=True))


@pytest.fixture(scope="module")
def first_glm(hosts):
    return Served(hosts, {"model": str(supplies.model())}, ask="\n")


@pytest.fixture(scope="module")
def snapshot():
    return pretrained.download()


@pytest.fixture(scope="module")
def first_gpt2(hosts, snapshot, tmp_path_factory):
    with pretrained.hub(hosts.lab, snapshot, tmp_path_factory.mktemp("hub")) as settings:
        return Served(hosts, settings)


@pytest.fixture
def glm(first_glm):
    return first_glm.again()


@pytest.fixture
def gpt2(first_gpt2):
    return first_gpt2.again()


def test_the_endpoint_matches_transformers_on_the_decoded_model(glm, first_glm):
    assert "curl http://127.0.0.1:8000/v1/chat/completions" in first_glm.said
    request = {"model": "glm-5.3-flash", "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 1}
    reply = glm.request(request | {"return_token_ids": True, "ignore_eos": True}, timeout=300)
    tokens, logprobs = greedy(glm.lab.variables["sparkfleet_model"], PROMPT, 8)
    assert reply["choices"][0]["token_ids"] == tokens
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-3)


def test_a_rerun_changes_nothing_and_ranks_are_unprivileged(glm):
    pids = glm.pids()
    assert "No changes." in glm.deploy("serve").stdout
    assert glm.pids() == pids
    for host, pid in zip(HOSTS, pids, strict=True):
        assert glm.lab.on(host, f"stat -c %U /proc/{pid}").stdout == "sparkfleet\n"


def test_every_route_needs_the_key(glm):
    schema = json.loads(glm.lab.on("spark-1", "curl -sf http://127.0.0.1:8000/openapi.json").stdout)
    routes = [path for path, methods in schema["paths"].items() if "post" in methods]
    assert {"/invocations", "/v1/completions"} <= set(routes)
    glm.deploy("serve", api_key="correct horse battery")
    for path in routes:
        curl = ["curl", "-gso/dev/null", "-w%{http_code}", "--json", "{}", f"http://127.0.0.1:8000{path}"]
        assert glm.lab.on("spark-1", *curl).stdout == "401", path
    glm.deploy("serve")
    assert glm.request(timeout=60)


def test_a_killed_rank_is_healed_without_the_controller(glm):
    pids = glm.pids()
    glm.lab.on("spark-3", "systemctl kill --signal=KILL sparkfleet-serve")
    glm.await_restart(pids, timeout=900)
    assert glm.request(timeout=60)


def test_an_upgrade_to_8_bits_is_proved_and_can_be_rolled_back(glm, tmp_path):
    glm.use(skip_checks=UNCHANGED)
    before = glm.state()["current"]
    said = glm.deploy("upgrade", stack=stack_with(tmp_path, NOTE), dense_bits=8).stdout
    moved = float(re.search(r"Logprobs are within (\S+) of", said)[1])
    assert moved > 1e-3, "the weights were not rounded"
    state = glm.state()
    assert state["previous"]["release"] == before["release"] != state["current"]["release"]
    assert state["current"]["speedups"] == ["8 bits"]

    glm.deploy("rollback")
    assert distance(before["answers"], glm.state()["current"]["answers"]) < 1e-3


def test_a_patch_that_kills_the_engine_is_caught_early_or_else_undone(glm, tmp_path):
    glm.use(skip_checks=UNCHANGED)
    before, pids, stack = glm.state()["current"], glm.pids(), stack_with(tmp_path, FATAL)
    caught = glm.deploy("upgrade", stack=stack, check=False)
    assert (caught.returncode, "this patch breaks rank 2" in caught.stdout) == (1, True)
    assert glm.pids() == pids

    failed = glm.deploy("upgrade", stack=stack, skip_checks=[*UNCHANGED, "engine"], check=False)
    assert failed.returncode == 1
    assert "spark-3's log:" in failed.stdout
    assert "this patch breaks rank 2" in failed.stdout
    assert f"went back to release {before['release']}" in failed.stdout
    assert [glm.state(host)["current"] for host in HOSTS] == [before] * 4
    assert glm.request(timeout=60)


def test_gpt2s_greedy_tokens_are_those_of_transformers(gpt2, snapshot):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(snapshot)
    model = AutoModelForCausalLM.from_pretrained(snapshot, dtype=torch.float32)
    request = {"model": GPT2, "prompt": PROMPTS, "max_tokens": TOKENS, "temperature": 0}
    reply = gpt2.request(request | {"return_token_ids": True}, timeout=300)
    for prompt, choice in zip(PROMPTS, reply["choices"], strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        generated = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        expected = generated[0, inputs["input_ids"].shape[1] :].tolist()
        assert choice["token_ids"] == expected
        assert choice["text"] == tokenizer.decode(expected)


def test_the_printed_curl_line_works_without_a_chat_template(gpt2, first_gpt2):
    (curl,) = re.findall(r"^ +(curl .*)$", first_gpt2.said, re.MULTILINE)
    reply = json.loads(gpt2.lab.on("spark-1", curl).stdout)
    assert reply["model"] == GPT2
    assert reply["choices"][0]["text"]


def test_gpt2s_own_first_layers_were_checked_and_the_plugin_is_left_out(gpt2, first_gpt2):
    assert "engine passed" in first_gpt2.said
    assert not any("sparkfleet" in word or "glm" in word for word in gpt2.state()["current"]["args"])


def test_only_what_vllm_loads_is_on_the_nodes(gpt2):
    folder = f"{gpt2.root}/artifacts/{gpt2.state()['current']['artifact']}"
    for host in HOSTS:
        assert gpt2.lab.on(host, "ls", folder).stdout.split() == FILES


def test_a_rerun_and_the_status_need_no_hub(gpt2):
    assert "No changes." in gpt2.deploy("serve").stdout
    assert "endpoint: healthy" in gpt2.deploy("status").stdout


def test_an_upgrade_from_a_folder_of_the_same_files_is_proved(gpt2, snapshot):
    before = gpt2.state()["current"]
    folder = f"--data=sparkfleet_model={snapshot}"
    upgraded = gpt2.deploy("upgrade", folder, engine_args="--max-model-len 256")
    assert "+args += --max-model-len 256" in upgraded.stdout
    assert "Logprobs are within" in upgraded.stdout
    after = gpt2.state()["current"]
    assert (after["artifact"], after["served_name"]) == (before["artifact"], GPT2)
    assert gpt2.request({"model": GPT2, "prompt": "Hi", "max_tokens": 1}, timeout=60)
