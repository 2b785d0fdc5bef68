"""Launches and their diffs, as an operator reads them."""

import difflib
import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release.past import is_harmless
from sparkfleet.remote.node import Node
from sparkfleet.serving import exam
from sparkfleet.serving.endpoint import endpoint
from sparkfleet.site import secrets
from sparkfleet.site.engine_flags import parse, secret_values
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.state import Deployment, Launch, Selection, launch_part


def text_diff(name: str, old: str, new: str) -> str:
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), name, name, n=1, lineterm="")
    return "\n".join(lines)


def settings_diff(name: str, old: Mapping[str, Any] | None, new: Mapping[str, Any]) -> str:
    """Compared before masking, so that a changed secret shows as a change."""
    old = old or {}
    for settings in (old, new):
        secrets.hide_in_launch(settings.get("args", ()), settings.get("env", {}))
    before = list(_lines(old, new))
    after = list(_lines(new, new))
    shown = {"-": dict(before), "+": dict(after), " ": dict(after)}
    diff = text_diff(name, "\n".join(line for line, _ in before), "\n".join(line for line, _ in after))
    lines = []
    for line in diff.splitlines():
        sign, text = line[0], line[1:]
        lines.append(sign + shown.get(sign, {}).get(text, text))
    return "\n".join(lines)


def launch_diff(old: Deployment | None, launch: Launch, selection: Selection) -> str:
    before = old and {**_profile_line(old), **launch_part(old)}
    return settings_diff("launch", before, {**_profile_line(selection), **launch})


def _profile_line(selection: Selection) -> dict[str, str]:
    return {"profile": selection["profile"]} if "profile" in selection else {}


def conclusion(cluster: Cluster, serving: Deployment, head: Node | None = None) -> str:
    """What was proved, and then where it serves."""
    profile = f"{cluster.name} remembers the profile {serving['profile']}." if "profile" in serving else ""
    return "\n".join(filter(None, (exam.summary(serving), profile, endpoint(cluster, serving, head))))


def _lines(settings: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each line as it is compared, and as it is shown."""
    for name, value in settings.items():
        if name == "env":
            for key, text in sorted(value.items()):
                shown = _variable(key, text, new.get("env", {}).get(key))
                yield f"env.{key} = {json.dumps(text)}", f"env.{key} = {shown}"
        elif name == "args":
            for flag in parse(value):
                yield f"args += {json.dumps(flag.words)}", f"args += {_flag(flag.words)}"
        elif isinstance(value, dict):
            for key, item in sorted(value.items()):
                line = f"{name}.{key} = {json.dumps(item)}"
                yield line, secrets.masked(line)
        else:
            line = f"{name} = {json.dumps(value)}"
            yield line, secrets.masked(line)


def _variable(name: str, value: str, new_value: str | None) -> str:
    if masking.is_secret(name, value):
        return masking.MASK
    # Nothing says where a value came from that is no longer given, so it may have been in the vault.
    if value != new_value and not is_harmless(value):
        return masking.MASK
    if secrets.is_known(value) or secrets.is_known(new_value or ""):
        return masking.MASK
    return json.dumps(secrets.masked(value))


def _flag(words: list[str]) -> str:
    line = secrets.masked(shlex.join(words))
    for secret in secret_values(words):
        line = line.replace(secret, masking.MASK)  # However short it is.
    return line.replace("\n", "\\n")
