"""Which models are held to which answers, and what rank 0 makes of replies that no small model gives.

test_real_engine.py has real vLLM answer, with a sound model and with a spoiled one.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sparkfleet.models import glm
from sparkfleet.serving import exam
from sparkfleet.synth import synthesize
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import logprobs
from sparkfleet_runtime.node.serving.client import Server
from sparkfleet_runtime.node.serving.exam import needle, questions, sitting, subject
from tests.artifact.plain import write_plain
from tests.artifact.support import SMALL

GB = 10**9
TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
CHATS = {"reasons": False, "takes_effort": False}
THINKS = {"reasons": True, "takes_effort": True}
ALL = ["answers", "needle", "tool-call"]


def compose(size=100 * GB, template=THINKS, args=TOOLS, old=None, skipped=(), untrained=False, **config):
    config = {"num_hidden_layers": 45, "vocab_size": 150_000, "num_attention_heads": 64} | config
    model = {"config": {"text_config": config}, "weight_bytes": size, "is_untrained": untrained}
    return exam.compose(model, template, {"artifact": "a", "args": list(args)}, old, skipped)


def passed_before(artifact="a", **ways):
    findings = [{"name": name.replace("_", "-"), "passed": way, "detail": ""} for name, way in ways.items()]
    return {"artifact": artifact, "findings": findings}


@pytest.mark.parametrize(
    ("case", "asked", "required"),
    [
        ({"args": glm.FAMILY.defaults["cuda"]}, ALL, ALL),
        ({"args": []}, ALL[:2], ALL[:2]),
        ({"args": [*TOOLS, "--no-enable_auto_tool_choice"]}, ALL[:2], ALL[:2]),
        ({"skipped": ["needle"]}, ALL[::2], ALL[::2]),
        ({"size": GB}, ALL, ALL[:2]),
        ({"size": GB, "sliding_window": 512}, ALL, ALL[:1]),
        ({"size": GB, "old": passed_before(tool_call="chat")}, ALL, ALL),
        ({"size": GB, "old": passed_before("another", tool_call="chat")}, ALL, ALL[:2]),
        ({"template": None}, ALL[:2], []),
        ({"template": None, "old": passed_before(answers="text", needle=None)}, ALL[:2], ALL[:1]),
        ({"untrained": True}, ALL, []),
        ({"args": [*TOOLS, "--load-format=dummy"]}, [], []),
        ({"size": GB // 10}, [], []),
        ({"num_hidden_layers": 5}, [], []),
        ({"vocab_size": 320}, [], []),
    ],
)
def test_what_a_model_is_asked_and_held_to(case, asked, required):
    parts = compose(**case)["parts"]
    assert [part["name"] for part in parts if part["ways"]] == asked
    assert [part["name"] for part in parts if not part["excuse"]] == required


def test_a_model_that_has_chatted_or_is_launched_for_chats_must_answer_in_a_chat():
    assert compose(args=[])["parts"][0]["ways"] == ["chat", "text"]
    assert compose(args=[], old=passed_before(answers="chat"))["parts"][0]["ways"] == ["chat"]
    assert compose()["parts"][0]["ways"] == ["chat"]


class Scripted(BaseHTTPRequestHandler):
    """Knows everything and reasons first, but for what `server.spoil` does to a choice. A word is a token."""

    def do_GET(self):
        self.reply({"data": [{"max_model_len": self.server.context}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body.get("prompt") or body["messages"][0]["content"]
        count = len(prompt.split())
        if self.path == "/tokenize":
            return self.reply({"count": count})
        self.server.bodies.append(body)
        if count + body["max_tokens"] > self.server.context or ("messages" in body and self.server.refuses):
            return self.reply({"error": "refused"}, 400)
        known = {asked: q.answers[0] for q in questions.QUESTIONS for asked in (q.text, q.opening)}
        answer = f"**{known.get(prompt, needle.CODE).title()}**."
        call = {"function": {"name": "get_weather", "arguments": '{"city": "Oslo, Norway"}'}}
        message = {"reasoning": answer, "content": answer, "tool_calls": [call] if "tools" in body else None}
        choice = {"text": answer, "message": message, "finish_reason": "stop"}
        self.server.spoil(choice)
        return self.reply({"choices": [choice], "usage": {"prompt_tokens": count}})

    def reply(self, body, status=200):
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture
def engine():
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.bodies, server.context, server.refuses, server.spoil = [], 262144, False, lambda choice: None
        client = Server("127.0.0.1", server.server_port, "glm")
        server.sit = lambda paper: exam.summary({"findings": sitting.sit(client, paper, 5)})
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_reasoning_model_gets_low_effort_and_room(engine):
    assert engine.sit(compose()).count("(") == 3
    assert {(body["reasoning_effort"], body["max_tokens"]) for body in engine.bodies} == {("low", 1024)}


@pytest.mark.parametrize(("context", "least_after"), [(262144, 2048), (4096, 600), (3520, 100)])
def test_the_needle_lies_beyond_2048_tokens_in_any_context_that_holds_it(engine, context, least_after):
    engine.context = context
    assert "Not proved" not in engine.sit(compose())
    before, after = engine.bodies[-2]["messages"][0]["content"].split(needle.CODE)
    assert len(before.split()) > 2048
    assert len(after.split()) > least_after


def test_a_short_context_is_no_fault(engine):
    engine.context = 512
    proved, unproved = engine.sit(compose()).splitlines()
    assert proved == "Proved: known answers (5 of 5 right)."
    assert unproved.endswith("holds only 512 tokens: a needle beyond 2,048 tokens; a tool call.")


def test_no_question_gives_its_answer_away():
    for question in questions.QUESTIONS:
        for asked in (question.text, question.opening):
            assert not any(answer in asked.lower() for answer in question.answers)


def calling(name, arguments):
    return lambda choice: choice["message"].update(
        tool_calls=[{"function": {"name": name, "arguments": arguments}}]
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda choice: choice["message"].update(content="A fine day."),
            "0 of 5 right.*'A fine day.'.*answers",
        ),
        (lambda choice: choice["message"].update(content=None), "0 of 5 right"),
        (lambda choice: choice["message"].update(content="Paris Tokyo cold 73910"), r"\[check: needle"),
        (lambda choice: choice["message"].update(tool_calls=[]), "found no call.*tool-call"),
        (calling("get_weather", '{"city": "Os'), r"a call of 'get_weather' with '{\"city\": \"Os'"),
        (calling("get_weather", '{"town": "Oslo"}'), "tool-call"),
        (calling("get_wether", '{"city": "Oslo"}'), "a call of 'get_wether'"),
        (lambda choice: choice.pop("message"), "of an unknown form"),
    ],
)
def test_a_wrong_reply_fails_the_trial_and_not_a_rollback(engine, spoil, message):
    engine.spoil = spoil
    with pytest.raises(SparkfleetError, match=message) as caught:
        engine.sit(compose())
    patches, *_, skipping = exam.remedy(str(caught.value), glm.PATCHES)
    assert "vllm-glm-pool-bounds" in patches
    assert "to sparkfleet_skip_checks" in skipping
    assert "Not proved, since the model failed it" in engine.sit(exam.waived(compose()))


def test_reasoning_that_our_limit_cuts_short_counts(engine):
    def cut_short(choice):
        choice["finish_reason"] = "length"
        choice["message"]["content"] = None

    engine.spoil = cut_short
    assert "Not proved" not in engine.sit(compose())


def test_a_template_that_refuses_our_chat_leaves_plain_text(engine):
    engine.refuses = True
    assert engine.sit(compose(template=CHATS, args=[])).count(", as plain text") == 2


@pytest.mark.parametrize(
    ("stored", "own", "fields"),
    [
        (None, None, None),
        ("{{ messages }}", None, {"max_tokens": 64}),
        ("{{ messages }}<think>", None, {"max_tokens": 1024}),
        ("{{ reasoning_effort }}<think>", None, {"max_tokens": 1024, "reasoning_effort": "low"}),
        ("{{ reasoning_effort }}<think>", "{{ messages }}" * 500, {"max_tokens": 64}),
        (None, "own.jinja", {"max_tokens": 1024}),
    ],
)
def test_the_chat_template_says_how_to_get_an_answer(tmp_path, monkeypatch, stored, own, fields):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.jinja").write_text("<think>")
    layout = Layout(tmp_path)
    folder = write_plain(layout.artifact("a"))
    if stored:
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": stored}))
    template = subject.template(layout, "a", own)
    assert (template and exam.chat_fields(template)) == fields


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_transformers_has_just_made_is_untrained_until_one_step(tmp_path, dtype):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    layout = Layout(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).to(getattr(torch, dtype))
    model.save_pretrained(layout.artifact("new"), max_shard_size="20KB")
    tokens = torch.arange(16)[None]
    model(tokens, labels=tokens).loss.backward()
    torch.optim.Adam(model.parameters(), lr=0.1).step()
    model.save_pretrained(layout.artifact("trained"))
    assert [subject.describe(layout, name)["is_untrained"] for name in ("new", "trained")] == [True, False]


@pytest.mark.parametrize("name", ["hybrid", "sidecars", "tr3-2.0bpw"])
def test_every_layouts_weights_are_counted(tmp_path, name):
    layout = Layout(tmp_path)
    folder = synthesize(layout.artifact("a"), layout=name, **SMALL)
    stored = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
    assert subject.describe(layout, "a")["weight_bytes"] == stored


@pytest.mark.parametrize(
    ("noise", "change", "tolerance"),
    [
        (0.0, {}, 0.25),
        (0.9, {}, 2.7),
        (0.0, {"args": ["--kv-cache-dtype=fp8"]}, 0.5),
        (0.0, {"addresses": ["a", "b"]}, 0.5),
        (0.9, {"speedups": ["8 bits"]}, 2.7),
        (None, {}, 0.5),
    ],
)
def test_the_tolerance_follows_the_noise(noise, change, tolerance):
    old = {"args": [], "addresses": ["a"]}
    assert logprobs.tolerance_for(old, old | change, noise) == pytest.approx(tolerance)
