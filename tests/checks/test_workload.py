"""What a node makes of a server's answers: in the check `engine`, in the warm-up and for the status."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.checks.workload import TOKENS, judge
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import api

WORKLOAD = {"batches": [[3], [3, 4, 5], [4, 3000]], "drafts": False}
DRAFTS = (
    '# HELP vllm:spec_decode_num_draft_tokens_total x\nvllm:spec_decode_num_draft_tokens_total{e="0"} %s\n'
)


class Scripted(BaseHTTPRequestHandler):
    """Answers well, but for what `server.spoil` does to the choices of a request."""

    def do_GET(self):
        models = json.dumps({"data": [{"max_model_len": 64}]})
        self.reply(self.server.metrics if self.path == "/metrics" else models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        if body.get("stream"):
            events = ({"choices": [], "usage": {"completion_tokens": n}} for n in (0, 1, 4, 7, 16, 16))
            self.reply("".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")
            return
        steps = range(body["max_tokens"])
        choices = [
            {
                "logprobs": {
                    "token_logprobs": [-5.5 for _ in steps],
                    "top_logprobs": [{"a": -5.5} for _ in steps],
                }
            }
            for _ in body["prompt"]
        ]
        self.server.spoil(choices)
        self.reply(json.dumps({"choices": choices, "usage": {"completion_tokens": len(steps)}}))

    def reply(self, text):
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def engine(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.bodies, server.metrics, server.spoil = [], "", lambda choices: None
        launch = {"api_host": "127.0.0.1", "api_port": server.server_port, "served_name": "glm"}
        server.node = (Layout(tmp_path), launch)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_each_batch_is_one_request_and_no_prompt_is_another_ones_prefix(engine):
    assert judge(api.server(*engine.node), WORKLOAD) == "finite logprobs in batches of 1, 2, 3"
    assert [list(map(len, body["prompt"])) for body in engine.bodies] == WORKLOAD["batches"]
    assert len({prompt[0] for body in engine.bodies for prompt in body["prompt"]}) == 6
    assert {body["temperature"] for body in engine.bodies} == {0, 1}


@pytest.mark.parametrize("logprob", [float("nan"), float("-inf"), float("inf"), -9999.0, None])
def test_one_bad_logprob_in_a_padded_batch_fails(engine, logprob):
    def spoil(choices):
        if len(choices) == 3:
            choices[2]["logprobs"]["token_logprobs"][-1] = logprob

    engine.spoil = spoil
    with pytest.raises(SparkfleetError, match="batch of 3, a prompt of 5 tokens got a NaN or infinite"):
        judge(api.server(*engine.node), WORKLOAD)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda choices: choices.pop(), "0 prompts were answered"),
        (lambda choices: choices[0]["logprobs"]["token_logprobs"].pop(), f"and not {TOKENS}"),
        (lambda choices: choices[0].update(logprobs=None), "of an unknown form"),
    ],
)
def test_an_answer_that_falls_short_fails(engine, spoil, message):
    engine.spoil = spoil
    with pytest.raises(SparkfleetError, match=message):
        judge(api.server(*engine.node), WORKLOAD)


def test_a_drafter_must_be_seen_to_draft(engine):
    server, workload = api.server(*engine.node), WORKLOAD | {"drafts": True}
    for engine.metrics in ("", DRAFTS % "0.0"):
        with pytest.raises(SparkfleetError, match="made no draft"):
            judge(server, workload)
    engine.metrics = DRAFTS % "66.0"
    assert judge(server, workload).endswith("with 66 tokens drafted")


def test_a_first_deploy_is_not_proved_by_nan(engine):
    assert len(api.answers(*engine.node, 5)) == 3
    engine.spoil = lambda choices: choices[0]["logprobs"]["top_logprobs"][1].update(a=-9999.0)
    with pytest.raises(SparkfleetError, match="NaN or infinite"):
        api.answers(*engine.node, 5)


def test_the_warm_up_of_a_drafting_engine_outlasts_two_steps_of_seven_drafts(engine):
    api.warm_up(*engine.node, 5)
    engine.metrics = DRAFTS % "0.0"
    api.warm_up(*engine.node, 5)
    assert [body["max_tokens"] > 1 + 8 for body in engine.bodies] == [False, False, True, True]


def test_the_speed_goes_by_the_tokens_in_each_event(engine, monkeypatch):
    monkeypatch.setattr(api, "speed_of", sorted)
    assert api.speed(*engine.node, 5) == [1, 4, 7, 16]


@pytest.mark.parametrize(
    ("arrivals", "rate"),
    [
        ({1: 2.0, 2: 2.5, 3: 3.0, 4: 3.5}, 2),
        ({1: 2.0, 4: 2.5, 7: 3.0, 8: 3.5}, 6),  # the last step is cut short
        ({3: 2.0, 6: 2.5}, 6),
        ({16: 2.0}, None),
    ],
)
def test_the_rate_with_several_tokens_in_a_step(arrivals, rate):
    assert api.speed_of(arrivals) == {"first_token_seconds": 2.0, "tokens_per_second": rate}
