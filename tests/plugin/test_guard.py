"""The API key, on every route of the official release's real app."""

import pytest

from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import api
from sparkfleet_runtime.node.serving.launch import command
from tests.plugin import official
from tests.plugin.launches import gb10_launch

pytestmark = pytest.mark.slow

KEY = "correct-horse-battery"
# vLLM's own key leaves out those that are not under /v1.
RUN_THE_MODEL = [
    "POST /v1/completions",
    "POST /v1/chat/completions",
    "POST /invocations",
    "GET /health_generate",
    "WEBSOCKET /v1/realtime",
]


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    layout = Layout(tmp_path_factory.mktemp("node"))
    layout.secrets.mkdir()
    launch = gb10_launch(api_host="0.0.0.0", api_key=KEY)
    variables = api.guard_variables(layout, launch) | {"SPARKFLEET_DRAIN_FILE": str(layout.root / "draining")}
    snippet = "from tests.plugin.routes import survey; result = survey(*given)"
    return official.run(snippet, [command(layout, launch, 0)[2:], variables, KEY])


@pytest.mark.parametrize("case", ["no key", "wrong key", "key file lost"])
def test_without_the_key_only_health_reaches_the_engine(answers, case):
    assert {route.split()[1] for route, (_, reached) in answers[case].items() if reached} == {"/health"}
    refused = {route for route, (status, _) in answers[case].items() if status in (401, 1008)}
    exempt = {route for route in answers[case] if route.startswith("OPTIONS ") or route.endswith(" /health")}
    assert refused == answers[case].keys() - exempt


def test_with_the_key_requests_get_through(answers):
    assert [route for route in RUN_THE_MODEL if not answers["key"][route][1]] == []
    assert [route for route, (status, _) in answers["key"].items() if status in (401, 1008)] == []


def test_a_drain_turns_every_new_request_away(answers):
    assert {route for route, answer in answers["draining"].items() if answer != [503, False]} == {
        "POST /health"
    }
