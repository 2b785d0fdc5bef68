"""When the user's command is run, and by which node. All of it is pure.

Each node keeps the last event, and takes over a later one from its peers. Of the nodes that hear each other,
the lowest rank speaks. So an outage is told once, even if the node that told it dies or reboots.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict

from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.serving.report import Report
from sparkfleet_runtime.node.state import State

# For so long a watchdog may be silent before a higher rank speaks in its place. A deploy restarts it.
SILENCE_SECONDS = 10
# After a boot the links take a while, and a peer that was not heard yet may have told the news already.
FIRST_CONTACT_SECONDS = 120

Event = Literal["up", "down", "stopped"]


class Last(TypedDict):
    serial: int
    event: Event


class Word(TypedDict):
    """What one watchdog tells another."""

    last: Last
    addresses: list[str]  # of its launch
    stopped: bool


class Peer(NamedTuple):
    rank: int
    word: Word | None  # None if it gave no answer just now
    silent_seconds: float  # since its last answer, or else since this watchdog began to ask
    was_heard: bool


class Decision(NamedTuple):
    last: Last
    reason: str | None = None  # if the command is to be run, for the event in `last`


def nothing_yet() -> Last:
    return Last(serial=0, event="stopped")


def is_stopped(stored: State, own: Report) -> bool:
    """Only rank 0 knows of a trial that has failed with nothing to go back to."""
    return not state.active(stored) or (own["rank"] == 0 and not own["token"] and not own["obstacle"])


def decide(mine: Word, own: Report, peers: Sequence[Peer]) -> Decision:
    words = [peer.word for peer in peers if peer.word]
    members = [word for word in words if word["addresses"] == mine["addresses"]]
    last = max([mine["last"], *(word["last"] for word in members)], key=_recency)
    # A peer with other addresses means that a deploy is moving the ranks, or that this node has left.
    is_planned = mine["stopped"] or any(word["stopped"] for word in words) or members != words
    if is_planned:
        # An outage that was told stays open through a stop, so that its end is told too.
        return Decision(_after(last, "stopped") if last["event"] == "up" else last)
    if own["switching"] or not _is_speaker(own["rank"], peers):
        return Decision(last)
    if own["phase"] == "serving":
        if last["event"] == "up":
            return Decision(last)
        return Decision(_after(last, "up"), "all ranks serve" if last["event"] == "down" else None)
    if last["event"] == "up" and (reason := _outage(own)):
        return Decision(_after(last, "down"), reason)
    return Decision(last)


def _recency(last: Last) -> tuple[int, bool]:
    return last["serial"], last["event"] == "down"


def _after(last: Last, event: Event) -> Last:
    return Last(serial=last["serial"] + 1, event=event)


def _is_speaker(rank: int | None, peers: Sequence[Peer]) -> bool:
    """A node that lacks its address has no rank, and comes last."""
    for peer in peers:
        if not peer.was_heard and peer.silent_seconds < FIRST_CONTACT_SECONDS:
            return False
        if (rank is None or peer.rank < rank) and peer.silent_seconds < SILENCE_SECONDS:
            return False
    return True


def _outage(own: Report) -> str | None:
    """Why the cluster does not serve. A worker's rank runs on while only rank 0's watchdog is silent."""
    if own["rank"] is None:
        return own["obstacle"]
    if own["rank"] > 0:
        is_running = own["pid"] is not None and not own["trouble"]
        return None if is_running else "rank 0 cannot be reached from this node"
    if own["reason"]:
        return own["reason"]
    if own["waiting_for"]:
        return f"it waits for {own['waiting_for']}"
    return "the ranks are starting again after a reboot"
