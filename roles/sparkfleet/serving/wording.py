"""Launches, diffs and the endpoint, as an operator reads them."""

import difflib
import json
import re
import shlex
from collections.abc import Iterator, Mapping
from ipaddress import ip_address
from typing import Any

from sparkfleet.release.plan import Cluster
from sparkfleet.site.engine_flags import last_value
from sparkfleet_runtime.node.serving import api
from sparkfleet_runtime.node.state import Launch
from sparkfleet_runtime.node.transfer import store

_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASS(WORD|WD)?|CREDENTIALS?|AUTH|HEADERS)(_|$)", re.IGNORECASE)


def text_diff(name: str, old: str, new: str) -> str:
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), name, name, n=1, lineterm="")
    return "\n".join(lines)


def settings_diff(name: str, old: Mapping[str, Any] | None, new: Mapping[str, Any]) -> str:
    """Compared before masking, so that a changed secret shows as a change."""
    diff = text_diff(name, "\n".join(_lines(old or {})), "\n".join(_lines(new)))
    return "\n".join(map(_masked, diff.splitlines()))


def endpoint(cluster: Cluster, launch: Launch) -> str:
    head, address = cluster.nodes[0], ip_address(launch["api_host"])
    host = str(head.facts["ssh_address"] if address.is_unspecified else address)
    url = f"http://{f'[{host}]' if ':' in host else host}:{launch['api_port']}/v1"
    request: dict[str, object] = {"model": launch["served_name"]}
    if last_value(launch["args"], "--chat-template") or head.call(store.takes_chats, launch["artifact"]):
        route = "chat/completions"
        request["messages"] = [{"role": "user", "content": "Hello"}]
    else:
        route = "completions"
        request["prompt"] = "Once upon a time"
    request["max_tokens"] = 64
    curl = f"curl {url}/{route} --json {shlex.quote(json.dumps(request))}"
    if cluster.settings.api_key:
        curl += ' -H @- <<< "Authorization: Bearer $SPARKFLEET_API_KEY"'
    lines = [f"{cluster.name} serves {launch['served_name']} at {url}", f"  {curl}"]
    if not api.is_public(launch):
        forward = f"{launch['api_port']}:{host}:{launch['api_port']}"
        lines[0] += f" on {head}. To reach it from here: ssh -N -L {forward} {head}"
    return "\n".join(lines)


def _lines(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from (f"{name}.{key} = {json.dumps(text)}" for key, text in sorted(value.items()))
        elif name == "args":
            yield from (f"args += {flag}" for flag in re.split(r" (?=--)", shlex.join(value)))
        else:
            yield f"{name} = {json.dumps(value)}"


def _masked(line: str) -> str:
    name, equals, _ = line.partition(" = ")
    if name[1:].startswith("env.") and _SECRET_NAME.search(name):
        return f"{name}{equals}****"
    return re.sub(r"://[^/\s]*@", "://****@", line)
