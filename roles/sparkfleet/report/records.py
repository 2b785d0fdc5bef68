"""A node's records as a report shows them, and what they say of the release's checks."""

import json
import re
from contextlib import suppress
from typing import Any

from sparkfleet.report import launches
from sparkfleet.report.configuration import last_part
from sparkfleet.report.host_checks import Verdict
from sparkfleet.report.scrubber import Scrubber
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.builds.stamps import CHECKS
from sparkfleet_runtime.node.layout import RUN
from sparkfleet_runtime.node.report.stored import Stored

# Diffs, which are the owner's code, and long lists of hashes.
_LEFT_OUT = ("changes", "patched", "files", "diff", "sha256")
# In the history, these name who ran a deploy and whose model it served.
_PERSONAL = ("by", "launch")
_PLACES = ("model", "model_source", "drafter")
_MOST_ITEMS = 64
_DEEPEST = 8
_MOST_BENCHMARKS = 2  # Each has a whole launch, and a person is to read the file.


def shown(stored: Stored, scrubber: Scrubber) -> dict[str, object]:
    """The scrubber learns the launches' secrets, and has yet to see the result."""
    found: dict[str, object] = {}
    for name, record in stored["records"].items():
        try:
            found[name] = _pruned(json.loads(record["text"]), scrubber, depth=0)
        except (ValueError, RecursionError) as error:
            found[name] = f"damaged, {len(record['text'])} characters: {error}"
    return found


def newest_stamps(stored: Stored) -> dict[str, dict[str, Any]]:
    """What each check found when it last passed, with the time of that and the release."""
    found = {}
    for name, record in sorted(stored["records"].items(), key=lambda entry: entry[1]["written"]):
        if not name.endswith("/checks.json"):
            continue
        try:
            for key, stamp in json.loads(record["text"])["passed"].items():
                place = {"release": name.split("/")[1], "written": record["written"]}
                found[key.rpartition("-")[0]] = {"text": str(stamp["text"]), **stamp, **place}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            continue  # The record is shown as it is, or as damaged.
    return found


def verdicts(stored: Stored, is_checking: bool) -> dict[str, Verdict]:
    """Only a pass is recorded. So a check whose log is newer than its last pass has failed since."""
    stamps = newest_stamps(stored)
    logged = {name: stored["logs_written"].get(f"check-{name}.log", 0) for name in (*CHECKS, *stamps)}
    found = {}
    for check, log_time in logged.items():
        stamp = stamps.get(check)
        if stamp and stamp["written"] >= log_time:
            found[check] = Verdict("passed", f"release {stamp['release']}: {stamp['text']}")
        elif not log_time:
            found[check] = Verdict("not run")
        elif is_checking and log_time == max(logged.values()):
            found[check] = Verdict("not run", "It is running now.")
        else:
            found[check] = Verdict("failed", f"Its last run left no pass. See logs/check-{check}.log.")
    return found | _trials(stored)


def _trials(stored: Stored) -> dict[str, Verdict]:
    """The checks of the engine's answers. Rank 0 knows of a failure only until it boots again."""
    found = {}
    # The proof is newer than the state, until a deploy has taken it in.
    for findings in (
        _field(stored, "state.json", "current", "findings"),
        _field(stored, "proof.json", "findings"),
    ):
        with suppress(LookupError, TypeError):
            for finding in findings:
                detail = str(finding["detail"])
                found[str(finding["name"])] = Verdict("passed" if finding["passed"] else "not run", detail)
    reason = str(_field(stored, str(RUN / "trial.json"), "verdict", "reason"))
    for check in re.findall(r"\[check: ([a-z-]+)\]", reason):
        found[check] = Verdict("failed", f"In the last switch, {reason}")
    return found


def _field(stored: Stored, name: str, *keys: str) -> Any:
    """None if the record is missing or damaged, or lacks it."""
    try:
        value = json.loads(stored["records"][name]["text"])
        for key in keys:
            value = value[key]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return value


def _pruned(value: object, scrubber: Scrubber, depth: int) -> object:
    if not isinstance(value, dict | list):
        return value
    if depth > _DEEPEST:
        return "..."
    if isinstance(value, list):
        items = [_pruned(item, scrubber, depth + 1) for item in value[:_MOST_ITEMS]]
        return items if len(value) <= _MOST_ITEMS else [*items, "..."]

    fields: dict[str, object] = {}
    for key, item in list(value.items())[:_MOST_ITEMS]:
        if key in _LEFT_OUT or (key in _PERSONAL and isinstance(item, str)):
            continue
        if key == "args" and isinstance(item, list):
            fields[key] = launches.arguments([str(word) for word in item], scrubber)
        elif key == "env" and isinstance(item, dict):
            fields[key] = launches.variables({name: str(text) for name, text in item.items()}, scrubber)
        elif key in ("args", "env") or _names_a_secret(key, item):
            scrubber.hide(str(item or ""))
            fields[key] = item and masking.MASK
        elif key in _PLACES and isinstance(item, str):
            fields[key] = last_part(item, scrubber)
        elif key == "results" and isinstance(item, list):
            fields[key] = _pruned(item[-_MOST_BENCHMARKS:], scrubber, depth + 1)
        elif key == "answers" and _holds_logprobs(item):
            fields[key] = [_likeliest_tokens(answer) for answer in item]
        else:
            fields[key] = _pruned(item, scrubber, depth + 1)
    return fields


def _names_a_secret(key: str, value: object) -> bool:
    """A record's `token` names a switch."""
    return key != "token" and isinstance(value, str) and masking.is_secret(key, value)


def _holds_logprobs(answers: Any) -> bool:
    try:
        return all(isinstance(_likeliest_tokens(answer), str) for answer in answers)
    except (TypeError, ValueError, AttributeError):
        return False


def _likeliest_tokens(answer: list[dict[str, float]]) -> str:
    """What the model answered to one of our own prompts. Its logprobs would fill pages."""
    return "".join(max(step.items(), key=lambda entry: entry[1])[0] for step in answer)
