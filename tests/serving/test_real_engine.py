"""Real vLLM on one to four hosts that begin bare, with the tiny GLM and with pretrained weights."""

import json
import re
import subprocess

import pytest

from sparkfleet.sandbox import capacity, demo, demo_model, supplies
from sparkfleet_runtime.node.serving.logprobs import distance
from sparkfleet_runtime.node.serving.units import SERVE
from sparkfleet_runtime.node.state import Parallelism, parallelism
from tests.manual.reader import blocks
from tests.plugin.dense import greedy
from tests.report.support import Report
from tests.serving import pretrained
from tests.serving.fleet import CLI, HOSTS, PAIR, Fleet, stack_with
from tests.serving.pretrained import FILES, GPT2, SMOL
from tests.serving.served import Served

PROMPT = list(range(40, 60))
PROMPTS = ["The capital of France is", "Alan Turing theorized that computers would one day", "1, 2, 3, 4,"]
TOKENS = 16
# The first deploy runs these, and no patch here touches the flags, the kernels or the transport.
UNCHANGED = ["flags", "backend", "all-reduce"]
UNCHECKED = [*UNCHANGED, "engine"]
# Compiles, and passes every check on the controller. With FATAL set, rank 1 alone dies of it.
FATAL = """\
import os
import sys

if "FATAL" in os.environ and "--node-rank=1" in sys.argv:
    raise RuntimeError("this patch breaks rank 1")
"""
# The engine starts, and every logprob is finite. Attention just no longer sees tokens from BLIND_FROM on.
BLIND = """

import os


def _forward(self, positions, hidden_states):
    qkv, _ = self.qkv_proj(hidden_states)
    q, k, v = qkv.split([self.q_size, self.kv_size, self.kv_size], dim=-1)
    q, k = self.rotary_emb(positions, q, k)
    seen = positions < int(os.environ.get("BLIND_FROM", 2048))
    return self.o_proj(self.attn(q, k * seen[:, None], v * seen[:, None]))[0]


LlamaAttention.forward = _forward
"""
SMOL_WITH_TOOLS = (
    "--max-model-len 2688 --kv-cache-memory-bytes 256M --enable-auto-tool-choice --tool-call-parser hermes"
)


@pytest.fixture(scope="module")
def hosts(new_module_lab):
    return Fleet(new_module_lab(wheels=True))


@pytest.fixture(scope="module")
def first_glm(hosts):
    return Served(hosts, {"model": str(supplies.model())}, ask="\n")


@pytest.fixture(scope="module")
def answer_of_four(first_glm):
    return greedy_answer(first_glm.again())


@pytest.fixture(scope="module")
def first_pair(first_glm, answer_of_four):
    """The four have shrunk to two, which start in half the time."""
    return first_glm.on(PAIR, skip_checks=UNCHECKED)


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    """Settings for one more release, which several tests share: a build is dear. One rolls back from it."""
    additions = {CLI: FATAL, "vllm/model_executor/models/llama.py": BLIND}
    return {"stack": stack_with(tmp_path_factory.mktemp("stack"), additions), "release_retry": True}


@pytest.fixture(scope="module")
def snapshot():
    return pretrained.download()


@pytest.fixture(scope="module")
def first_gpt2(hosts, snapshot, tmp_path_factory):
    with pretrained.hub(hosts.lab, snapshot, tmp_path_factory.mktemp("hub")) as settings:
        return Served(hosts, settings | {"skip_checks": UNCHANGED}, PAIR)


@pytest.fixture
def glm(first_glm):
    return first_glm.again()


@pytest.fixture
def pair(first_pair):
    return first_pair.again()


@pytest.fixture
def gpt2(first_gpt2):
    return first_gpt2.again()


def greedy_answer(fleet):
    """The tiny GLM's tokens, and their logprobs."""
    request = {"model": "glm-5.3-flash", "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 1}
    reply = fleet.request(request | {"return_token_ids": True, "ignore_eos": True}, timeout=300)
    choice = reply["choices"][0]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def test_the_endpoint_matches_transformers_on_the_decoded_model(first_glm, answer_of_four):
    assert "curl http://127.0.0.1:8000/v1/chat/completions" in first_glm.said
    assert "Not proved, since the model is too small to know the answers" in first_glm.said
    tokens, logprobs = greedy(first_glm.variables["sparkfleet_model"], PROMPT, 8)
    assert answer_of_four == (tokens, pytest.approx(logprobs, abs=1e-3))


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


def test_vllms_benchmark_measures_the_endpoint_and_every_node_keeps_the_result(glm):
    _, _, _, *options = blocks("bench.md", "sh")[1].replace("\\\n", "").split()
    done = glm.deploy("bench", *options, stderr=subprocess.PIPE, bench_bandwidth=10)
    (cluster,) = json.loads(done.stdout)["clusters"]
    assert cluster["workload"]["prompt_tokens"] == 200
    assert [(row["streams"], row["requests"]) for row in cluster["rounds"]] == [(1, 4), (2, 4)]
    for row in cluster["rounds"]:
        assert (row["drafts"], row["other_tokens"]) == (None, 0)
        assert row["share_of_ceiling"] == pytest.approx(
            row["tokens_per_second"] * row["bytes_per_token"] / 1e10
        )
    for host in HOSTS:
        (kept,) = json.loads(glm.lab.on(host, "cat", f"{glm.root}/bench.json").stdout)["results"]
        assert kept["rounds"][0]["tokens_per_second"] == cluster["rounds"][0]["tokens_per_second"]


def assert_answers_as_four_did(fleet, first_glm, answer_of_four):
    size = len(fleet.members)
    launch = fleet.state()["current"]
    assert launch["artifact"] == first_glm.launch["artifact"]
    assert parallelism(launch) == Parallelism(tensor=size, pipeline=1)
    tokens, logprobs = answer_of_four
    assert greedy_answer(fleet) == (tokens, pytest.approx(logprobs, abs=1e-3))
    assert not any(fleet.pids(HOSTS[size:]))


def test_a_pair_gives_the_tokens_of_four_on_the_same_artifact(pair, first_glm, answer_of_four):
    assert_answers_as_four_did(pair, first_glm, answer_of_four)


def test_a_killed_rank_is_healed_without_the_controller(pair):
    pids = pair.pids(PAIR)
    pair.lab.on("spark-2", "systemctl kill --signal=KILL sparkfleet-serve")
    pair.await_restart(pids, timeout=900, hosts=PAIR)
    assert pair.request(timeout=60)


def test_an_upgrade_to_8_bits_is_proved_and_can_be_rolled_back(pair, patched):
    before = pair.state()["current"]
    said = pair.deploy("upgrade", **patched, dense_bits=8, skip_checks=UNCHANGED).stdout
    moved = float(re.search(r"Logprobs are within (\S+) of", said)[1])
    assert moved > 1e-3, "the weights were not rounded"
    state = pair.state()
    assert state["previous"]["release"] == before["release"] != state["current"]["release"]
    assert state["current"]["speedups"] == ["8 bits"]

    pair.deploy("rollback")
    assert distance(before["answers"], pair.state()["current"]["answers"]) < 1e-3


def test_a_patch_that_kills_the_engine_is_caught_early_or_else_undone(pair, patched):
    before, pids = pair.state()["current"], pair.pids()
    pair.use(**patched, engine_env={"FATAL": "1"})
    caught = pair.deploy("upgrade", skip_checks=UNCHANGED, check=False)
    assert (caught.returncode, "this patch breaks rank 1" in caught.stdout) == (1, True)
    assert pair.pids() == pids

    failed = pair.deploy("upgrade", check=False)
    assert failed.returncode == 1
    assert "spark-2's log:" in failed.stdout
    assert "this patch breaks rank 1" in failed.stdout
    assert "which serves again" in failed.stdout
    assert [pair.state(host)["current"] for host in PAIR] == [before] * 2
    assert pair.request(timeout=60)


def test_one_host_gives_the_tokens_of_four_on_the_same_artifact(first_glm, answer_of_four):
    alone = first_glm.on(HOSTS[:1], skip_checks=UNCHECKED)
    assert_answers_as_four_did(alone.fleet, first_glm, answer_of_four)


def test_a_pipeline_of_three_hosts_matches_transformers(first_glm):
    deeper = str(supplies.model(hosts=3))
    # The check costs a start, but no other test runs its small model as a pipeline.
    fleet = first_glm.on(HOSTS[:3], model=deeper, skip_checks=UNCHANGED).fleet
    assert parallelism(fleet.state()["current"]) == Parallelism(tensor=1, pipeline=3)
    tokens, logprobs = greedy(deeper, PROMPT, 8)
    assert greedy_answer(fleet) == (tokens, pytest.approx(logprobs, abs=1e-3))


def test_three_hosts_serve_smollm2_and_it_names_a_capital_in_the_demo(first_glm, capsys):
    model = demo_model.obtain(f"hf://{SMOL}", 3, capacity.for_serving(3).least)
    # So short a context holds no needle, which is slow. The next test finds one.
    settings = {"model": str(model.folder), "engine_args": "--max-model-len 256", "skip_checks": UNCHECKED}
    fleet = first_glm.on(HOSTS[:3], **settings).fleet
    demo.try_out(fleet.lab, model)
    said = capsys.readouterr().out
    assert re.search("^Model: .*Paris", said, re.MULTILINE)
    assert f"3 hosts are serving {SMOL} at TP3." in said
    assert [finding["passed"] for finding in fleet.state()["current"]["findings"]] == ["chat", None, None]

    question = {"messages": [{"role": "user", "content": "Is my biopsy bad?"}], "max_tokens": 4}
    assert fleet.request(question, "/v1/chat/completions", timeout=60)
    assert not fleet.request(question | {"model": "biopsy"}, "/v1/chat/completions")
    report = Report(fleet.deploy("report").stdout)
    report.path.unlink()
    assert report.leaks(["biopsy", *HOSTS]) == []
    assert "answers" in report.with_verdict("passed")[0]
    assert any(line.endswith('/chat/completions HTTP/1.1" 404') for line in report.hosts[0]["logs"][SERVE])


def test_right_answers_prove_smollm2_and_a_patch_that_spoils_it_is_refused(first_glm, patched, tmp_path):
    fleet = first_glm.fleet
    fleet.deploy("stop")
    fleet.members = HOSTS[:1]
    fleet.lab.variables = {}
    model = pretrained.smol_with_tools(tmp_path / "smol")
    # The one rank may have more than one core.
    cores = {"OMP_NUM_THREADS": "2"}
    fleet.use(model=str(model), engine_args=SMOL_WITH_TOOLS, skip_checks=UNCHECKED, engine_env=cores)

    # This model has no logprobs on record, so only its answers can tell.
    first = fleet.deploy("serve", **patched, engine_env=cores | {"BLIND_FROM": "3"}, check=False)
    assert first.returncode == 1
    assert "the model answers wrongly: 0 of 5 right, and 'What is the capital of France?' got" in first.stdout
    assert "add answers to sparkfleet_skip_checks" in first.stdout
    assert not any(fleet.pids())

    said = fleet.deploy("serve").stdout
    proved = r"Proved: known answers \([45] of 5 right\); a needle .* among 2,\d+ tokens\); a tool call \("
    assert re.search(proved, said), said
    assert "Not proved" not in said
    before = fleet.state()["current"]

    # Short prompts have the very same logprobs, so only the needle can tell.
    upgrade = fleet.deploy("upgrade", **patched, check=False)
    assert upgrade.returncode == 1
    assert re.search(r"asked for the code 7391 among .* \[check: needle\]", upgrade.stdout), upgrade.stdout
    assert "which serves again" in upgrade.stdout
    assert fleet.state()["current"] == before


def test_gpt2_is_proved_as_far_as_it_can_be(first_gpt2):
    assert "Proved: known answers (5 of 5 right, as plain text)." in first_gpt2.said
    assert "Not proved, since the context holds only 1,024 tokens: a needle" in first_gpt2.said
    assert "Not proved, since the launch offers no tools: a tool call." in first_gpt2.said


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


def test_the_demo_asks_for_a_completion_without_a_chat_template(gpt2, snapshot, capsys):
    demo.try_out(gpt2.lab, demo_model.obtain(str(snapshot), 2, capacity.for_serving(2).least))
    said = capsys.readouterr().out
    assert "/v1/completions" in said
    assert re.search(r"^Model: .*\w+ \w+ \w+", said, re.MULTILINE)
    assert f"2 hosts are serving {GPT2} at TP2." in said


def test_gpt2s_own_first_layers_were_checked_and_the_plugin_is_left_out(gpt2, first_gpt2):
    assert "engine passed" in first_gpt2.said
    assert not any("sparkfleet" in word or "glm" in word for word in gpt2.state()["current"]["args"])


def test_only_what_vllm_loads_is_on_the_nodes(gpt2):
    folder = f"{gpt2.root}/artifacts/{gpt2.state()['current']['artifact']}"
    for host in PAIR:
        assert gpt2.lab.on(host, "ls", folder).stdout.split() == FILES


def test_a_rerun_and_the_status_need_no_hub(gpt2):
    assert "No changes." in gpt2.deploy("serve").stdout
    assert "endpoint: healthy" in gpt2.deploy("status").stdout


def test_a_folder_of_the_same_files_is_the_same_artifact(gpt2, snapshot):
    folder = f"--data=sparkfleet_model={snapshot}"
    plan = gpt2.deploy("upgrade", "--dry", folder, engine_args="--max-model-len 256").stdout
    assert re.search(r"flag (added: --max-model-len|--max-model-len \S+ ->) 256", plan)
    assert "Cost: a restart of serving." in plan
