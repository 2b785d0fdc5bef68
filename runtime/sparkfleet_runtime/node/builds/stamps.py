"""Which checks a release has passed on this node, and so which expert backend its rank takes."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from sparkfleet_runtime.artifact.ranks import DEFAULT_TENSOR_SIZE
from sparkfleet_runtime.node import files, records
from sparkfleet_runtime.node.builds import release_record
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.state import Launch, parallelism

FORMAT = 1
FLAGS, BACKEND, ALL_REDUCE, ENGINE = CHECKS = ("flags", "backend", "all-reduce", "engine")

Subject = Mapping[str, object]  # what a check was run on, beside a launch

_UNPROVED = "exllamav3"  # what `auto` takes on a GPU where `fused` has not passed
_NO_BEARING = {"artifact", "served_name", "api_host", "api_port", "master_port", "watch_port", "by_rank"}


class Outcome(TypedDict):
    state: Literal["passed", "failed", "postponed"]
    text: str
    backend: str | None
    tuning: NotRequired[str | None]  # the backend's block shapes that were fastest on this node
    left_out: NotRequired[dict[str, str]]  # the speed-ups without which the engine passed, and why


def find(layout: Layout, launch: Launch, check: str, subject: Subject | None = None) -> Outcome | None:
    return _read(layout, launch).get(_key(layout, launch, check, subject))


def record(
    layout: Layout, launch: Launch, check: str, outcome: Outcome, subject: Subject | None = None
) -> None:
    """Stamps for other settings stay, so that a rollback finds its own."""
    passed = _read(layout, launch) | {_key(layout, launch, check, subject): outcome}
    records.write(_path(layout, launch), {"format": FORMAT, "passed": passed})


def backend(layout: Layout, launch: Launch) -> str:
    """What this node's rank is told to use."""
    if launch["backend"] != "auto":
        return launch["backend"]
    stamp = find(layout, launch, BACKEND)
    if stamp and stamp["backend"]:
        return stamp["backend"]
    if launch["device"] != "cuda":
        return "auto"
    return "fused" if release_record.lacks_extension(layout.release(launch["release"])) else _UNPROVED


def tuning(layout: Layout, launch: Launch) -> str | None:
    stamp = find(layout, launch, BACKEND)
    return stamp.get("tuning") if stamp else None


def _key(layout: Layout, launch: Launch, check: str, subject: Subject | None) -> str:
    """A hash of all that the outcome depends on, since the environment may hold secrets."""
    inputs = {name: value for name, value in launch.items() if name not in _NO_BEARING}
    parts: dict[str, Any] = dict(subject or {})
    flags = parts.pop("flags", None)
    if check == FLAGS:
        inputs = {"device": launch["device"], "env": launch["env"], "flags": flags}
    elif check == BACKEND:
        inputs = {name: inputs[name] for name in ("device", "backend", "env")}
        tensor = parallelism(launch).tensor
        # Stamps from before clusters of any size are for four ranks, and keep their keys.
        if tensor != DEFAULT_TENSOR_SIZE:
            inputs["tensor"] = tensor
    elif check == ALL_REDUCE:
        inputs |= {"args": None, "backend": None, "kernel": os.uname().release}
    else:
        inputs |= {"backend": backend(layout, launch), "toolkit": os.path.realpath(launch["cuda_home"])}
        inputs |= {"tuning": tuning(layout, launch), "subject": parts or None}
        if "by_rank" in launch:
            inputs["toolkits"] = [os.path.realpath(own["cuda_home"]) for own in launch["by_rank"]]
    inputs["driver"] = files.read("/sys/module/nvidia/version")
    return f"{check}-{hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]}"


def _path(layout: Layout, launch: Launch) -> Path:
    """Inside the release, so that it goes when that is pruned or built again."""
    return layout.release(launch["release"]) / "checks.json"


def _read(layout: Layout, launch: Launch) -> dict[str, Outcome]:
    """A damaged file holds no stamps: the checks run again."""
    stored = records.read_or_none(_path(layout, launch), FORMAT)
    if stored is None:
        return {}
    try:
        return {key: _stamp(fields) for key, fields in stored["passed"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def _stamp(fields: dict[str, Any]) -> Outcome:
    """Stamps from an older sparkfleet have no `tuning` and no `left_out`."""
    return Outcome(
        state="passed",
        text=fields["text"],
        backend=fields["backend"],
        tuning=fields.get("tuning"),
        left_out=dict(fields.get("left_out", {})),
    )
