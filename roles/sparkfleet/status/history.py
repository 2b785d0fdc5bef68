"""What served when, and why it changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from sparkfleet.cluster.observed import Observed
from sparkfleet_runtime.node.state import Event

_SHOWN = 5
_CHANGES_SHOWN = 4


@dataclass
class Entry:
    time: str
    by: str
    cause: str
    changes: list[str]
    launch: str | None
    release: str | None
    artifact: str | None
    outcome: str
    ended: str | None
    reason: str | None
    unattended: bool


def entries(seen: Observed) -> list[Entry]:
    return [_entry(event, is_judged=bool(seen.verdict)) for event in seen.state.get("history", [])]


def lines(cluster: str, history: Sequence[Entry]) -> Iterator[str]:
    """In the controller's time zone."""
    shown = history[-_SHOWN:]
    if not shown:
        return
    part = f" (the last {len(shown)} of {len(history)}; --json has all)" if len(history) > _SHOWN else ""
    yield f"{cluster}'s history{part}:"
    causes = max(len(entry.cause) for entry in shown)
    operators = max(len(entry.by) for entry in shown)
    for entry in shown:
        time = datetime.fromisoformat(entry.time).astimezone()
        head = f"  {time:%Y-%m-%d %H:%M %Z}  {entry.by:<{operators}}  {entry.cause:<{causes}}"
        yield f"{head}  {_what(entry)}{_ending(entry)}".rstrip()
        if entry.outcome == "failed":
            yield f"      Failed{_alone(entry)}: {entry.reason}"


def _entry(event: Event, is_judged: bool) -> Entry:
    return Entry(
        time=_time(event["at"]),
        by=event["by"],
        cause=event["cause"],
        changes=event["changes"],
        launch=event["launch"],
        release=event["release"],
        artifact=event["artifact"],
        outcome="unknown" if event["outcome"] == "open" and not is_judged else event["outcome"],
        ended=_time(event["ended"]) if "ended" in event else None,
        reason=event.get("reason"),
        unattended=event.get("unattended", False),
    )


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _what(entry: Entry) -> str:
    changes = entry.changes[:_CHANGES_SHOWN]
    if len(entry.changes) > _CHANGES_SHOWN:
        changes.append("...")
    return "; ".join(changes) or entry.launch or ""


def _alone(entry: Entry) -> str:
    return " after its deploy had gone" if entry.unattended else ""


def _ending(entry: Entry) -> str:
    if entry.outcome == "open":
        return ". On trial"
    if entry.outcome == "unknown":
        return ". Only rank 0 knows how it has ended"
    if entry.outcome == "done" and entry.cause in ("profile", "settings"):
        return ", without a restart"
    return f". Proved{_alone(entry)}" if entry.outcome == "proved" and entry.unattended else ""
