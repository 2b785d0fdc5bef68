"""What follows from the records. Nodes and controllers must agree on it, so all of it is pure."""

from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, TypedDict, cast

from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.serving import history
from sparkfleet_runtime.node.state import Deployment, Evidence, Launch, Selection, State


class Verdict(TypedDict):
    """What rank 0 has made of a trial."""

    token: str
    outcome: Literal["open", "proved", "failed"]
    evidence: Evidence  # of a proved one
    reason: str  # why it failed
    culprits: list[int]  # the ranks whose logs may tell more
    ended: NotRequired[float]  # by the wall clock, if rank 0 saw it happen


class Doing(TypedDict):
    """One look at a rank."""

    halted: bool
    cpu_ticks: int
    compiling: bool


def failed(token: str, reason: str, culprits: Sequence[int] = ()) -> Verdict:
    nothing = Evidence(answers=[])
    return Verdict(token=token, outcome="failed", evidence=nothing, reason=reason, culprits=list(culprits))


def forgotten(token: str) -> Verdict:
    """Only a proof outlives a boot, so a trial that rank 0 does not know has failed."""
    return failed(token, "the node of rank 0 restarted, or the deploy ended before the trial began")


def merged(states: Sequence[State], name: str, size: int) -> State:
    """What a cluster's nodes amount to, if an interrupted run left them apart or some have moved in.

    The latest launches count. One stopped node keeps all ranks from starting, and so stops the cluster.
    """
    written = [found for found in states if found["serial"]]
    own = _own(written, name, size)
    latest = max(own, key=lambda found: found["serial"], default=state.empty()).copy()
    for found in own:
        if found["wanted"] == "stopped" and shares_launch(found, latest):
            latest = history.with_stop_of(latest, found)
            latest["wanted"] = "stopped"
    return latest


def shares_launch(first: State, second: State) -> bool:
    """True of any two members, since a trial begins only when all agree on the launch before it."""
    return bool(_tokens(first) & _tokens(second))


def _tokens(stored: State) -> set[str | None]:
    tokens = {stored["current"]["token"] if stored["current"] else None}
    if stored["trial"]:
        tokens.add(stored["trial"]["token"])
    return tokens


def is_named(stored: State, name: str) -> bool:
    """Format 1 has no name, and passes for any."""
    return "cluster" not in stored or stored["cluster"]["name"] == name


def _own(written: Sequence[State], name: str, size: int) -> list[State]:
    """Serials of two clusters cannot be compared. So the name decides between them, and then the number."""

    def kin(stored: State) -> list[State]:
        return [other for other in written if shares_launch(stored, other) or _same_cluster(stored, other)]

    if named := [found for found in written if is_named(found, name)]:
        return max(map(kin, named), key=len)
    # If most nodes hold the state of another name, that cluster was renamed or split.
    largest = max(map(kin, written), key=len, default=[])
    return largest if 2 * len(largest) > size else []


def _same_cluster(first: State, second: State) -> bool:
    return "cluster" in first and first["cluster"] == second.get("cluster")


def settled(before: State, verdict: Verdict) -> State:
    """The state without its trial, if that has ended."""
    trial, terms, current = before["trial"], before["terms"], before["current"]
    if not (trial and terms) or verdict["outcome"] == "open":
        return before
    after = history.with_ending(before, trial, verdict["outcome"], verdict["reason"], verdict.get("ended"))
    after["trial"] = None
    after["terms"] = None
    if verdict["outcome"] == "failed":
        if terms["otherwise"] == "stopped":
            after["wanted"] = "stopped"
        return after

    if current and state.launch_part(current) != state.launch_part(trial):
        after["previous"] = current
    _make_current(after, cast(Deployment, {**trial, **verdict["evidence"]}))
    after["policy"] = terms["policy"]
    after["abandoned"] = abandoning(before["abandoned"], terms["abandon"], trial)
    return after


def reselected(before: State, selection: Selection) -> State:
    """The state in which the current launch stands for another profile. With its token, it runs on."""
    current = before["current"]
    assert current, "only a launch that was proved can stand for a profile"
    rest = {name: value for name, value in current.items() if name not in Selection.__annotations__}
    after = before.copy()
    _make_current(after, cast(Deployment, {**rest, **selection}))
    return after


def _make_current(changed: State, deployment: Deployment) -> None:
    """The profile that is left is shelved in the same step, so that no interruption can lose its files."""
    shelved = dict(changed.pop("shelved", {}))
    if left := changed["current"]:
        shelved[state.profile_of(left)] = state.files_of(left)
    shelved.pop(state.profile_of(deployment), None)
    if shelved:
        changed["shelved"] = shelved
    changed["current"] = deployment


def abandoning(traits: Sequence[state.Trait], left: state.Trait, serving: Launch) -> list[state.Trait]:
    """Adds what a rollback left, and drops what serves after all."""
    return [trait for trait in (*traits, left) if not has_trait(serving, trait)]


def has_trait(launch: Mapping[str, object], trait: state.Trait) -> bool:
    return all(launch.get(name) == value for name, value in trait.items())


def frozen_ranks(before: Mapping[int, Doing], after: Mapping[int, Doing]) -> list[int]:
    """Which ranks the others wait for, from two looks at an engine that makes no progress.

    Ranks that wait in a collective may spin or sleep. So taking no CPU time marks only a minority.
    """
    ranks = [rank for rank in after if rank in before]
    halted = [rank for rank in ranks if before[rank]["halted"] and after[rank]["halted"]]
    if halted:
        return halted
    idle = [rank for rank in ranks if before[rank]["cpu_ticks"] == after[rank]["cpu_ticks"]]
    return idle if 2 * len(idle) < len(ranks) else []


def name_frozen(ranks: Sequence[int]) -> str:
    if not ranks:
        return "no rank stands out"
    return " and ".join(f"rank {rank} is frozen" for rank in ranks)
