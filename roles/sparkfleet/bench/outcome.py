"""One cluster's benchmark, as data. `--json` prints it as it stands."""

from dataclasses import dataclass, field
from typing import TypedDict

from sparkfleet.bench.ceiling import Ceilings
from sparkfleet.bench.earlier import Earlier
from sparkfleet_runtime.node.bench.figures import Round
from sparkfleet_runtime.node.bench.rounds import Workload, name_streams


class Change(TypedDict):
    """As fractions of the earlier figures."""

    first_token_seconds: float
    tokens_per_second: float


class Row(Round):
    bytes_per_token: int | None
    ceiling_tokens_per_second: float | None
    share_of_ceiling: float | None
    change: Change | None


@dataclass
class Outcome:
    name: str
    error: str | None = None
    launch: str | None = None
    workload: Workload | None = None
    bandwidth: float | None = None
    rounds: list[Row] = field(default_factory=list)
    earlier: Earlier | None = None
    remarks: list[str] = field(default_factory=list)
    kept: bool = False


def rows(rounds: list[Round], ceilings: Ceilings, earlier: Earlier | None) -> list[Row]:
    found: list[Row] = []
    for number, measured in enumerate(rounds):
        ceiling = ceilings.tokens_per_second(number)
        row: Row = {
            **measured,
            "bytes_per_token": ceilings.token_bytes[number],
            "ceiling_tokens_per_second": ceiling,
            "share_of_ceiling": measured["tokens_per_second"] / ceiling if ceiling else None,
            "change": _change(earlier.rounds[number], measured) if earlier else None,
        }
        found.append(row)
    return found


def doubts(rounds: list[Round]) -> list[str]:
    """What else than the launch's speed went into the figures."""
    found = []
    for measured in rounds:
        streams = name_streams(measured["streams"])
        if measured["other_tokens"]:
            found.append(
                f"Other clients took {measured['other_tokens']:,} tokens during the round of {streams}. "
                "They slowed it, and their drafts count among its own."
            )
        if measured["preemptions"]:
            found.append(f"The cache did not hold {streams}, so vLLM began some requests anew.")
    return found


def _change(old: Round, new: Round) -> Change:
    return Change(
        first_token_seconds=new["first_token_seconds"] / old["first_token_seconds"] - 1,
        tokens_per_second=new["tokens_per_second"] / old["tokens_per_second"] - 1,
    )
