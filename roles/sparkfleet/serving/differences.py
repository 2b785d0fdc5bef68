"""What changes from one launch to the next, a line for each thing, with its old and its new value.

Values are compared before they are masked, so that a changed secret shows as a change.
"""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sparkfleet.cluster.described import Described, patch_changes, shortened
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.past import is_harmless
from sparkfleet.site import secrets
from sparkfleet.site.engine_flags import parse, secret_values
from sparkfleet.site.settings import PREFIX, Settings
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.state import Cause
from sparkfleet_runtime.wording import grouped

_TOLD_BY_LABEL = ("release", "artifact", "drafter")
# For the fields of a launch or a policy that do not bear the name of a setting.
_TITLES = {
    "nccl": f"{PREFIX}nccl_library",
    "addresses": "the ranks' addresses",
    "ring": "ring cabling",
    "rdma": "the demand for RDMA",
    "by_rank": "the hosts' own settings",
    "pipeline": "pipeline stages",
    "speedups": "speed-ups",
    "tls": "TLS",
    "peers": "addresses that the firewall lets in",
    "unwalled": "addresses without the firewall",
}
_WHEN_ABSENT = {"pipeline": 1, "tls": False}


def between(old: Described, new: Described, to_keep: bool = False) -> list[str]:
    """Lines `to_keep` outlive the vault that could tell their secrets, so they hold fewer values."""
    lines = [*_release(old, new), *_models(old, new)]
    if old.profile != new.profile:
        lines.append(f"profile: {old.profile} -> {new.profile}")
    return [*map(secrets.masked, lines), *of_settings(old.launch, new.launch, to_keep)]


def cause_of(seen: Observed, new: Described) -> Cause:
    """Why serve.py or upgrade.py starts the ranks."""
    if not seen.state["current"]:
        return "first start"
    old = seen.described(seen.state["current"])
    if old.profile != new.profile:
        return "profile"
    if (old.launch["release"], old.launch["artifact"]) != (new.launch["release"], new.launch["artifact"]):
        return "upgrade"
    if old.launch["addresses"] != new.launch["addresses"]:
        return "hosts"
    if old.launch != new.launch:
        return "settings"
    return "repair" if seen.active and seen.is_outdated else "start"


def of_settings(old: Mapping[str, Any], new: Mapping[str, Any], to_keep: bool = False) -> list[str]:
    """For two launches, or two policies."""
    for settings in (old, new):
        secrets.hide_in_launch(settings.get("args", ()), settings.get("env", {}))
    lines = []
    for name in {**new, **old}:
        before = old.get(name, _WHEN_ABSENT.get(name))
        after = new.get(name, _WHEN_ABSENT.get(name))
        if before == after or name in _TOLD_BY_LABEL:
            continue
        if name == "args":
            lines += _flags(before or [], after or [])
        elif name == "env":
            lines += _variables(before or {}, after or {}, to_keep)
        else:
            lines.append(secrets.masked(f"{_title(name)}: {_value(before)} -> {_value(after)}"))
    return lines


def as_diff(lines: Sequence[str]) -> str:
    """For a plan, which prints it below the summary of its change."""
    return "\n".join(f"      {line}" for line in lines)


def _release(old: Described, new: Described) -> list[str]:
    ids = f"release {old.launch['release']} -> {new.launch['release']}"
    if old.launch["release"] == new.launch["release"]:
        return []
    if not (old.versions and new.versions):
        return [f"{old.engine} -> {new.engine}"]
    lines = []
    for name in {**new.versions, **old.versions}:
        before, after = old.versions.get(name, "none"), new.versions.get(name, "none")
        if before != after:
            lines.append(f"{name} {before} -> {after}")
    lines += patch_changes(old.label, new.label)
    return lines or [f"{ids}: the lock, a patch, a build option or sparkfleet's runtime differs"]


def _models(old: Described, new: Described) -> Iterator[str]:
    if old.launch["artifact"] != new.launch["artifact"]:
        yield _model(old, new)
    if old.launch.get("drafter") != new.launch.get("drafter"):
        before, after = _drafter(old), _drafter(new)
        yield f"drafter {after}: other files" if before == after else f"drafter {before} -> {after}"


def _model(old: Described, new: Described) -> str:
    if old.model != new.model:
        return f"model {old.model} -> {new.model}"
    before, after = old.label.get("model_source"), new.label.get("model_source")
    if before and after and before != after:
        return shortened(f"model {before} -> {after}")
    return f"model {new.model}: other files"


def _drafter(described: Described) -> str:
    if "drafter" not in described.launch:
        return "none"
    return shortened(described.label.get("drafter", described.launch["drafter"]))


def _title(name: str) -> str:
    return _TITLES.get(name) or (PREFIX + name if name in Settings.model_fields else name)


def _value(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, list):
        return ", ".join(map(_value, value)) or "none"
    if isinstance(value, dict):
        return json.dumps(value)
    return "none" if value is None else str(value)


def _flags(old: Sequence[str], new: Sequence[str]) -> list[str]:
    before = grouped((flag.words, flag.name) for flag in parse(old))
    after = grouped((flag.words, flag.name) for flag in parse(new))
    lines = []
    for name in {**after, **before}:
        dropped = [_flag(words) for words in before.get(name, []) if words not in after.get(name, [])]
        added = [_flag(words) for words in after.get(name, []) if words not in before.get(name, [])]
        if len(dropped) == len(added) == 1:
            lines.append(f"flag {dropped[0]} -> {added[0].removeprefix(f'{name} ')}")
        else:
            lines += [f"flag dropped: {flag}" for flag in dropped]
            lines += [f"flag added: {flag}" for flag in added]
    return lines or ["the same flags, in another order or number"]


def _flag(words: list[str]) -> str:
    line = secrets.masked(shlex.join(words))
    for secret in secret_values(words):
        line = line.replace(secret, masking.MASK)  # However short it is.
    return line.replace("\n", "\\n")


def _variables(old: Mapping[str, str], new: Mapping[str, str], to_keep: bool) -> Iterator[str]:
    for name in sorted({*old, *new}):
        before, after = old.get(name), new.get(name)
        # An old value may still be in use elsewhere, so it is as secret as the one that replaces it.
        is_secret = any(secrets.is_known(value) for value in (before, after) if value)
        # Nothing says where a value came from that is no longer given, so it may have been in the vault.
        was = None if before is None else _variable(name, before, is_secret or not is_harmless(before))
        if after is None:
            yield f"variable dropped: {name}={was}"
            continue
        now = _variable(name, after, secrets.is_known(after) or (to_keep and not is_harmless(after)))
        if before is None:
            yield f"variable added: {name}={now}"
        elif before != after:
            yield f"variable {name}: {was} -> {now}"


def _variable(name: str, value: str, is_hidden: bool) -> str:
    if is_hidden or masking.is_secret(name, value):
        return masking.MASK
    return shlex.quote(secrets.masked(value)).replace("\n", "\\n")
