"""What served when, and why it changed. It is a part of the state, so every node has it. All here is pure.

A trial's event is written with the trial. Its end follows from rank 0's verdict, as all else does.
"""

from typing import Literal

from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.state import Deployment, Event, Launch, State

MOST_EVENTS = 50
_MOST_CHANGES = 12
_LONGEST_CHANGE = 200
_LONGEST_REASON = 400


def with_event(before: State, event: Event) -> State:
    changes = [_cut(line, _LONGEST_CHANGE) for line in event["changes"]]
    if len(changes) > _MOST_CHANGES:
        kept = _MOST_CHANGES - 1
        changes[kept:] = [f"{len(changes) - kept} more changes"]
    events = [*before.get("history", []), event | {"changes": changes}]
    return before | {"history": events[-MOST_EVENTS:]}


def with_stop_of(latest: State, stopped: State) -> State:
    """A stop takes no new serial, and may have reached only some of the nodes."""
    events = stopped.get("history", [])
    if events and events[-1]["cause"] == "stop" and events[-1] not in latest.get("history", []):
        return with_event(latest, events[-1])
    return latest


def with_ending(
    before: State,
    trial: Deployment,
    outcome: Literal["open", "proved", "failed"],
    reason: str,
    ended: float | None,
) -> State:
    """A copy of the state, in which the event of its trial has ended."""
    event = _event_of(before, trial["token"])
    # A stop may have recorded the end already, and with a better reason than a restarted rank 0 has.
    if not event or event["outcome"] == outcome:
        return before.copy()
    changed = event | {"outcome": outcome}
    if reason:
        changed["reason"] = _cut(masking.masked(reason, _secrets(trial)), _LONGEST_REASON)
    if ended is not None:
        changed["ended"] = ended
    return _replaced(before, event, changed)


def as_unattended(before: State, token: str) -> State:
    event = _event_of(before, token)
    return _replaced(before, event, event | {"unattended": True}) if event else before


def _event_of(stored: State, token: str) -> Event | None:
    return next((event for event in stored.get("history", []) if event.get("token") == token), None)


def _replaced(before: State, old: Event, new: Event) -> State:
    return before | {"history": [new if event is old else event for event in before["history"]]}


def _secrets(launch: Launch) -> list[str]:
    """An engine's error may quote any variable, and a node cannot tell which of them came from the vault."""
    return [
        *launch["env"].values(),
        *masking.in_variables(launch["env"]),
        *masking.in_arguments(launch["args"]),
    ]


def _cut(text: str, longest: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= longest else f"{line[: longest - 3]}..."
