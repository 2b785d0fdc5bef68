"""Which of the kept results a new one is compared with."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime

from sparkfleet.bench import workload as workloads
from sparkfleet.cluster.described import Described
from sparkfleet.release.past import is_harmless
from sparkfleet.serving import differences
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.bench.figures import Round
from sparkfleet_runtime.node.bench.results import Result
from sparkfleet_runtime.node.state import Launch


@dataclass(frozen=True)
class Earlier:
    time: str
    launch: str
    differences: list[str]
    rounds: list[Round]


def to_keep(launch: Launch) -> Launch:
    """Results outlive a secret's use, so they hold only what tells whether it has changed."""
    kept = launch.copy()
    kept["env"] = {}
    for name, value in launch["env"].items():
        is_open = is_harmless(value) and not masking.is_secret(name, value)
        kept["env"][name] = value if is_open else f"sha256:{hashlib.sha256(value.encode()).hexdigest()[:8]}"
    return kept


def find(new: Result, kept: list[Result], previous: Launch | None) -> Earlier | None:
    """That of the launch before, or else the latest of any other launch."""
    alike = [old for old in _of_other_launches(new, kept) if old["workload"] == new["workload"]]
    if not alike:
        return None
    of_previous = [old for old in alike if previous and old["launch"] == to_keep(previous)]
    old = (of_previous or alike)[-1]
    return Earlier(
        time=datetime.fromtimestamp(old["at"], UTC).isoformat(timespec="seconds"),
        launch=_described(old).title,
        differences=differences.between(_described(old), _described(new), to_keep=True),
        rounds=old["rounds"],
    )


def how_to_get_one(new: Result, kept: list[Result], has_previous: bool) -> str:
    others = _of_other_launches(new, kept)
    repeatable = [old for old in others if old["workload"]["prompts"] == new["workload"]["prompts"]]
    if repeatable:
        old = repeatable[-1]
        return (
            f"{_described(old).title} was measured with another workload. "
            f"To compare, add {workloads.as_options(old['workload'])}"
        )
    advice = "No earlier launch was measured. Run this again after the next upgrade or change of settings"
    if has_previous:
        return f"{advice}, or after deploys/rollback.py."
    return f"{advice}."


def _of_other_launches(new: Result, kept: list[Result]) -> list[Result]:
    return [old for old in kept if old["launch"] != new["launch"]]


def _described(result: Result) -> Described:
    return Described(result["launch"], result["selection"], result["label"])
