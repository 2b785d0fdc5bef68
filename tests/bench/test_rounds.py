"""What rank 0 runs, with the benchmark of the vLLM that Sparks get, against a stand-in for the API."""

from pathlib import Path

import pytest

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.bench import load, prompts, rounds
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import api
from tests.bench.endpoint import CLOSING, KEY, OPENING, serving
from tests.plugin import official

PROGRAM = (official.PROJECT / "roles/sparkfleet/bench/program.py").read_text()
WORKLOAD = {"streams": [1, 3], "prompt_tokens": 300, "answer_tokens": 16, "prompts": prompts.VERSION}


class Node:
    def __init__(self, root, endpoint):
        self.endpoint = endpoint
        self.layout = Layout(root)
        self.launch = {
            "release": "r",
            "device": "cpu",
            "api_host": "0.0.0.0",
            "api_port": endpoint.server_port,
            "served_name": "a_model",
        }
        files.write(api.key_file(self.layout), KEY)
        self.server = api.server(self.layout, self.launch)

    def install(self, script):
        files.write(self.layout.release("r") / "venv/bin/python", f"#!/bin/sh\n{script}\n", 0o755)

    def install_vllm(self):
        self.install(f'VLLM_TARGET_DEVICE=cpu exec "{official.environment()}/bin/python" "$@"')

    def measure(self, patience=600):
        return rounds.measure(self.layout, self.launch, WORKLOAD, True, PROGRAM, patience)


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "IDENTITY", {})
    monkeypatch.setattr(rounds.facts, "meminfo", lambda: {"MemAvailable": 4 << 30})
    with serving() as endpoint:
        yield Node(tmp_path, endpoint)


@pytest.mark.slow
def test_rounds_leave_the_warm_up_out_and_share_no_prefix_cache(node):
    node.install_vllm()
    lone, several = node.measure()
    assert (lone["requests"], several["requests"]) == (4, 6)
    assert lone["drafts"] == {"steps": 32, "proposed": 64, "accepted": 32}
    assert (lone["other_tokens"], several["other_tokens"]) == (0, 0)
    sent = node.endpoint.completions
    assert len({(body["cache_salt"], bytes(body["prompt"][:32])) for body in sent}) == 1 + 4 + 3 + 6
    assert {(len(body["prompt"]), body["temperature"], body["ignore_eos"]) for body in sent} == {
        (300, 0, True)
    }


@pytest.mark.slow
def test_the_key_is_on_no_command_line_and_a_failed_request_fails_the_round(node):
    node.install_vllm()
    with load.started(node.layout, node.launch, node.server, PROGRAM) as sender:
        assert sender.send([[1, 2]], 8, 1, lambda: None)["completed"] == 1
        process = Path(f"/proc/{sender._child.pid}")
        assert PROGRAM in files.read(process / "cmdline")
        assert KEY not in files.read(process / "cmdline")
        assert files.read(process / "oom_score_adj") == "1000\n"
        for fault, reason in [("refuse", "Service Unavailable"), ("break off", "the answer ended before")]:
            node.endpoint.fault = fault
            with pytest.raises(SparkfleetError, match=f"2 of 2 requests failed, the first with: {reason}"):
                sender.send([[1], [2]], 8, 2, lambda: None)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo No module named aiohttp >&2; exit 1", "benchmark failed:\n    No module named aiohttp"),
        ("kill -KILL $$", "ended by signal 9. If memory ran out"),
        ("exec sleep 600", "the engine has made no progress"),
    ],
)
def test_a_benchmark_that_ends_or_stalls_says_so(node, monkeypatch, script, reason):
    node.install(script)
    if "sleep" in script:
        monkeypatch.setattr(load, "_TICK_SECONDS", 0.01)
    with pytest.raises(SparkfleetError, match=reason):
        node.measure(patience=0 if "sleep" in script else 600)


def test_nothing_starts_without_free_memory(node, monkeypatch):
    monkeypatch.setattr(rounds.facts, "meminfo", lambda: {"MemAvailable": 300 << 20})
    with pytest.raises(SparkfleetError, match=r"needs 1.5 GiB of memory, and 300.0 MiB are free"):
        node.measure()


@pytest.mark.parametrize("tokens", [100, 1024, 50_000])
def test_prompts_have_their_length_and_keep_the_task_and_the_template(node, tokens):
    texts = [bytes(prompt).decode() for prompt in prompts.build(node.server, 4, tokens, chat=True)]
    assert {len(text) for text in texts} == {tokens}
    assert all(text.startswith(f"{OPENING}Day ") for text in texts)
    assert texts[0].endswith(f"\n\nWrite a long essay about how harbours grew into cities.{CLOSING}")
    assert texts[1].endswith(f"\n\nWrite a parser for JSON in Python, with tests.{CLOSING}")


def test_a_model_without_a_chat_template_gets_a_text_to_continue(node):
    (prompt,) = prompts.build(node.server, 1, 100, chat=False)
    assert bytes(prompt).startswith(b"Day 1: ")
    assert bytes(prompt).endswith(b"into cities.\n\n")


def test_prompts_too_short_for_a_task_are_refused(node):
    with pytest.raises(
        SparkfleetError, match=r"takes 74 with this model. Raise sparkfleet_bench_prompt_tokens"
    ):
        prompts.build(node.server, 1, 20, chat=True)
