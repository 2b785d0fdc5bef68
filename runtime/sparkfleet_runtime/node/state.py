"""What the cluster should be serving. The controller writes the same record to all four nodes."""

from typing import Literal, NotRequired, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import disk as real_disk
from sparkfleet_runtime.node import records
from sparkfleet_runtime.node.files import Disk
from sparkfleet_runtime.node.layout import USER, Layout

FORMAT = 1


class RankSettings(TypedDict):
    """The parts of a launch that a host may set for itself."""

    cuda_home: str
    rdma: bool


class Launch(TypedDict):
    """All that ranks start from, so that a change to any of it needs a restart."""

    release: str
    artifact: str
    device: str
    cuda_home: str
    addresses: list[str]  # by rank; a node's rank is that of the address it has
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


Answer = list[dict[str, float]]  # for each greedy step, the likeliest tokens and their logprobs


class Deployment(Launch):
    token: str  # new with each switch; ranks start only when all four nodes have the same
    answers: list[Answer]  # to the fixed prompts, from when it was proved


class Policy(TypedDict):
    """What the watchdog follows, and takes up without a restart."""

    start_timeout: float
    hang_timeout: float
    max_restarts: int
    peers: list[str]  # the addresses that the nodes may reach each other from
    firewall: bool  # whether any node has one
    unwalled: NotRequired[list[str]]  # the addresses of the nodes that then go without


class State(TypedDict):
    format: int
    serial: int  # where an interrupted run left nodes apart, the highest counts
    wanted: Literal["running", "stopped"]
    current: Deployment | None
    previous: Deployment | None
    trial: Deployment | None  # started, and not yet proved
    policy: Policy | None
    # For each rollback, what set the launch that it left apart.
    abandoned: NotRequired[list[dict[str, object]]]


def empty() -> State:
    return State(
        format=FORMAT, serial=0, wanted="stopped", current=None, previous=None, trial=None, policy=None
    )


def read(layout: Layout, disk: Disk = real_disk) -> State:
    path = layout.root / "state.json"
    remedy = "Delete it and run deploys/serve.py, which restores it from the other nodes."
    try:
        state: State = records.read(path, FORMAT, disk=disk)
        if not state.keys() >= empty().keys():
            raise records.Damaged("fields are missing")
    except FileNotFoundError:
        return empty()
    except records.NotJson as error:
        raise SparkfleetError(f"{path} is not JSON: {error}. {remedy}") from None
    except records.Damaged:
        raise SparkfleetError(f"{path} is not a node's state. {remedy}") from None
    return state


def write(layout: Layout, state: State, disk: Disk = real_disk) -> None:
    # Not for all to read: the engine's environment may hold secrets.
    records.write(layout.root / "state.json", state, mode=0o640, group=USER, disk=disk)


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
    """What should be running now."""
    return (state["trial"] or state["current"]) if state["wanted"] == "running" else None
