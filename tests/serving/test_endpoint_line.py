"""The curl line of a run that does not know the API's key, as restart.py does not without the vault."""

from dataclasses import replace

import pytest

from sparkfleet.serving import endpoint
from sparkfleet_runtime.node.serving import keys
from tests.spark.planning import Plan

LAUNCH = {"artifact": "m", "args": [], "api_host": "127.0.0.1", "api_port": 8000, "served_name": "glm"}


@pytest.mark.parametrize("digests", [{}, {keys.UNNAMED: "0" * 64}])
def test_it_sends_a_key_if_rank_0_holds_one(monkeypatch, digests):
    def answer(node, function, *args):
        return {"digests": digests} if function is keys.held else None

    monkeypatch.setattr(endpoint, "tunnel_command", lambda *_: None)
    cluster = replace(Plan(answer, size=1).cluster, unknown=frozenset({"api_key"}))
    assert ("Authorization: Bearer" in endpoint.endpoint(cluster, LAUNCH)) == bool(digests)
