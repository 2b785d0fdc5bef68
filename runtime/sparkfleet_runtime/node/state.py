"""What the cluster should be serving. Only the controller writes it, and the same to every node."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast

from sparkfleet_runtime.node import copies
from sparkfleet_runtime.node import disk as real_disk
from sparkfleet_runtime.node.files import Disk
from sparkfleet_runtime.node.layout import Layout

FORMAT = 2
NO_PROFILE = "none"
_FIELDS_OF_FORMAT_1 = frozenset({"serial", "wanted", "current", "previous", "trial", "policy"})

Wanted = Literal["running", "stopped"]
Trait = dict[str, object]  # some fields of a launch, with their values


class RankSettings(TypedDict):
    """The parts of a launch that a host may set for itself."""

    cuda_home: str
    rdma: bool


class Parallelism(NamedTuple):
    """Each stage of the pipeline holds some of the layers, cut among `tensor` neighbouring ranks."""

    tensor: int
    pipeline: int


class Launch(TypedDict):
    """All that ranks start from, so that a change to any of it needs a restart."""

    release: str
    artifact: str
    device: str
    cuda_home: str
    addresses: list[str]  # by rank, however many there are; a node's rank is that of the address it has
    ring: bool
    rdma: bool  # whether every rank must have it
    nccl: str | None  # the operator's own library
    served_name: str
    api_host: str
    api_port: int
    master_port: int
    watch_port: int
    backend: str
    args: list[str]
    env: dict[str, str]
    # These are absent where there is none, as in every launch that an older sparkfleet recorded.
    speedups: NotRequired[list[str]]  # that `args` holds
    drafter: NotRequired[str]  # the artifact of another model that drafts
    by_rank: NotRequired[list[RankSettings]]  # where hosts differ
    pipeline: NotRequired[int]  # its stages, if there are several
    tls: NotRequired[bool]  # whether the API speaks it, with the certificate among the node's secrets


Answer = list[dict[str, float]]  # for each greedy step, the likeliest tokens and their logprobs
Way = Literal["chat", "text"]  # of putting a question: in a chat, or as a text to continue


class Finding(TypedDict):
    """How one part of an exam went."""

    name: str
    passed: Way | None
    detail: str  # what was passed, or why that is not proved


class Evidence(TypedDict):
    """What a launch showed when it was proved. An older sparkfleet kept the answers alone."""

    answers: list[Answer]  # to the fixed prompts
    noise: NotRequired[float]  # how far their logprobs moved when they were asked again
    findings: NotRequired[list[Finding]]


class Selection(TypedDict):
    """What the lab chose beside the launch. No rank reads it, so a change needs no restart."""

    profile: NotRequired[str]
    idle_drafter: NotRequired[str]  # the artifact of a drafter that is named, and left out of the launch


class Files(TypedDict):
    """What must stay on a node, for a return to a launch to need no copy or build."""

    release: str
    artifacts: list[str]


class Label(TypedDict):
    """A launch's release and artifacts in words. Nothing is decided by it, so it is never drift."""

    sources: dict[str, str]  # each one's version, commit or hash
    patches: dict[str, str]  # the digest of each that applies, or nothing where that is not on record
    model: NotRequired[str]
    model_source: NotRequired[str]  # the folder, or the Hub's repository and commit
    drafter: NotRequired[str]


class Deployment(Launch, Evidence, Selection):
    token: str  # new with each switch; ranks start only when all nodes have taken up the same
    label: NotRequired[Label]  # which format 1 lacks


class Chat(TypedDict):
    """The fields of a chat request that get an answer from this model."""

    max_tokens: int
    reasoning_effort: NotRequired[str]


class Part(TypedDict):
    name: str  # of its check
    ways: list[Way]  # tried in turn; none if it is not asked
    excuse: str  # why the model need not pass it; empty if it must


class Exam(TypedDict):
    """The known answers that a trial asks for."""

    chat: Chat
    parts: list[Part]


class Policy(TypedDict):
    """What the watchdog follows, and takes up without a restart."""

    start_timeout: float
    hang_timeout: float
    max_restarts: int
    peers: list[str]  # the addresses that the nodes may reach each other from
    firewall: bool  # whether any node has one
    unwalled: NotRequired[list[str]]  # the addresses of the nodes that then go without


class Terms(TypedDict):
    """All that the nodes need to finish or undo a trial without the controller."""

    policy: Policy  # which the state takes over if the trial is proved
    tolerance: float | None  # for the logprobs against those of `current`; None if they cannot be compared
    abandon: Trait  # what a rollback leaves behind if it is proved; otherwise empty
    otherwise: Wanted  # if it fails
    exam: NotRequired[Exam]


class Identity(TypedDict):
    """Whose state it is. Two labs may well use one name."""

    name: str
    id: str


Cause = Literal[
    "first start",
    "start",
    "upgrade",
    "settings",
    "hosts",
    "profile",
    "repair",
    "rollback",
    "restart",
    "maintenance",
    "stop",
]


class Event(TypedDict):
    """Something that a deploy did to serving."""

    at: float  # by the controller's wall clock
    by: str
    cause: Cause
    changes: list[str]
    launch: str | None  # in words; None for a stop
    release: str | None
    artifact: str | None
    outcome: Literal["open", "proved", "failed", "done"]  # It is "done" where there was no trial.
    # The rest is a trial's.
    token: NotRequired[str]
    ended: NotRequired[float]  # by rank 0's wall clock
    reason: NotRequired[str]
    unattended: NotRequired[bool]  # whether the deploy that began it had gone before it could record the end


class State(TypedDict):
    format: int
    serial: int  # where an interrupted run left nodes apart, the highest counts
    wanted: Wanted
    current: Deployment | None
    previous: Deployment | None
    trial: Deployment | None  # begun; only rank 0 knows how it has ended
    terms: Terms | None  # of that trial
    policy: Policy | None
    abandoned: list[Trait]  # for each rollback, what set the launch that it left apart
    cluster: NotRequired[Identity]  # which format 1 lacks
    shelved: NotRequired[dict[str, Files]]  # of the last launch of each profile but the current one
    history: NotRequired[list[Event]]  # the latest, in the order in which they were recorded


class Stored(NamedTuple):
    state: State | None  # None if no copy can be read
    damage: list[str]


def empty() -> State:
    return State(
        format=FORMAT,
        serial=0,
        wanted="stopped",
        current=None,
        previous=None,
        trial=None,
        terms=None,
        policy=None,
        abandoned=[],
    )


def inspect(layout: Layout, disk: Disk) -> Stored:
    """Raises only for a newer format."""
    record, damage = copies.read(disk, layout.state, FORMAT, _FIELDS_OF_FORMAT_1)
    if record is None:
        return Stored(None if damage else empty(), damage)
    return Stored(_from_format_1(record) if record["format"] == 1 else record, damage)


def read(layout: Layout, disk: Disk = real_disk) -> State:
    """One that is lost reads as empty, so that the deploy that restores it can run."""
    return inspect(layout, disk).state or empty()


def write(layout: Layout, state: State, disk: Disk) -> None:
    copies.write(disk, layout.state, state)


def erase(layout: Layout, disk: Disk) -> None:
    """Unlike a write, it works on a full disk."""
    for copy in (copies.spare_of(layout.state), layout.state):
        disk.remove(copy)
    disk.flush(layout.state.parent)


def _from_format_1(record: dict[str, Any]) -> State:
    """There the controller judged a trial. One that it left behind has no judge, and so has failed."""
    state = cast(State, {**empty(), **record, "format": FORMAT})
    trial, current, policy = state["trial"], state["current"], state["policy"]
    if trial and policy:
        can_go_back = current and place_of(current) == place_of(trial)
        otherwise = state["wanted"] if can_go_back else "stopped"
        state["terms"] = Terms(policy=policy, tolerance=None, abandon={}, otherwise=otherwise)
    return state


def launch_part(deployment: Mapping[str, Any]) -> Launch:
    return cast(Launch, {name: deployment[name] for name in Launch.__annotations__ if name in deployment})


def selection_part(deployment: Mapping[str, Any]) -> Selection:
    names = Selection.__annotations__
    return cast(Selection, {name: deployment[name] for name in names if name in deployment})


def profile_of(selection: Selection) -> str:
    return selection.get("profile", NO_PROFILE)


def files_of(deployment: Deployment) -> Files:
    idle = [deployment["idle_drafter"]] if "idle_drafter" in deployment else []
    return Files(release=deployment["release"], artifacts=[*artifacts(deployment), *idle])


def parallelism(launch: Launch) -> Parallelism:
    stages = launch.get("pipeline", 1)
    return Parallelism(tensor=len(launch["addresses"]) // stages, pipeline=stages)


def place_of(launch: Launch) -> tuple[list[str], int]:
    """Where its watchdogs find each other."""
    return launch["addresses"], launch["watch_port"]


def deployments(state: State) -> list[Deployment]:
    return [found for found in (state["current"], state["trial"], state["previous"]) if found]


def find(state: State, token: str | None) -> Deployment | None:
    return next((found for found in deployments(state) if found["token"] == token), None)


def policy_for(state: State, deployment: Deployment) -> Policy:
    policy = state["terms"]["policy"] if state["terms"] and deployment is state["trial"] else state["policy"]
    assert policy, "a launch that was proved has left its policy"
    return policy


def artifacts(launch: Launch) -> list[str]:
    """The ids of all that its ranks load."""
    if "drafter" in launch:
        return [launch["artifact"], launch["drafter"]]
    return [launch["artifact"]]


def for_rank(launch: Launch, rank: int) -> Launch:
    """The launch with one host's own settings."""
    own = launch.copy()
    if "by_rank" in launch:
        own["cuda_home"] = launch["by_rank"][rank]["cuda_home"]
        own["rdma"] = launch["by_rank"][rank]["rdma"]
    return own


def active(state: State) -> Deployment | None:
    """What should be running now, unless its trial has failed."""
    return (state["trial"] or state["current"]) if state["wanted"] == "running" else None
