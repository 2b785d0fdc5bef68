"""Requests to vLLM's own app, as a launch sets it up. Only official.py's environment can import this."""

import os
import re
from pathlib import Path

from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect
from vllm.entrypoints.launchers.app import build_app

from tests.plugin.inside import parse

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


class _Engine:
    """There is none. A handler that looks for it, or for any other service, is on its way to the model."""

    def __init__(self):
        vars(self)["asked"] = []

    def __getattr__(self, name):
        self.asked.append(name)
        raise RuntimeError(name)


def survey(arguments, variables, key):
    """For each case, by "METHOD path": the status, and whether a handler reached for the engine."""
    os.environ.update(variables, VLLM_SERVER_DEV_MODE="1")  # which adds routes
    key_file, drain_file = (Path(variables[f"SPARKFLEET_{name}_FILE"]) for name in ("KEY", "DRAIN"))
    app = build_app(parse(arguments), ("generate", "realtime"))
    app.state = engine = _Engine()
    client = TestClient(app, raise_server_exceptions=False)
    # The schema leaves out some routes, and newer FastAPI nests others.
    paths = {*app.openapi()["paths"], *(route.path for route in app.routes if hasattr(route, "path"))}

    def ask(method, path, headers):
        engine.asked.clear()
        body = {"model": "m", "prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
        url = re.sub(r"\{.*?\}", "1", path)
        return client.request(method, url, json=body, headers=headers).status_code, bool(engine.asked)

    def connect(headers):
        engine.asked.clear()
        try:
            with client.websocket_connect("/v1/realtime", headers=headers):
                return 101, bool(engine.asked)
        except WebSocketDisconnect as closed:
            return closed.code, bool(engine.asked)
        except RuntimeError:
            return 500, bool(engine.asked)

    def everything(token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        answers = {f"{method} {path}": ask(method, path, headers) for path in paths for method in _METHODS}
        return answers | {"WEBSOCKET /v1/realtime": connect(headers)}

    found = {"key file lost": everything(key)}
    key_file.write_text(key)
    found |= {"no key": everything(None), "wrong key": everything(key[:-1]), "key": everything(key)}
    drain_file.touch()
    found["draining"] = {
        f"POST {path}": ask("POST", path, {"Authorization": f"Bearer {key}"}) for path in paths
    }
    return found
