"""All that serving touches on a node. It is handed in, so that a simulator can run the same logic.

On a real node each part is a module, and `serving/parts.py` names them. Those modules document the functions.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypedDict

from sparkfleet_runtime.node.files import Disk
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.state import Answer, Launch


class Activity(TypedDict):
    """What the processes of a rank are doing."""

    halted: bool  # whether one is stopped by a signal or stuck in the kernel
    cpu_ticks: int
    compiler: bool  # whether one is a compiler


class Speed(TypedDict):
    first_token_seconds: float
    tokens_per_second: float | None


class Clock(Protocol):
    def monotonic(self) -> float: ...
    def time(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


class WatchedDisk(Disk, Protocol):
    def version(self, path: Path) -> int | None: ...
    def await_change(self, path: Path, known: int | None, seconds: float) -> None: ...
    def free_bytes(self, folder: Path) -> int: ...
    def locked(self, path: Path) -> AbstractContextManager[None]: ...


class Network(Protocol):
    def is_own(self, address: str) -> bool: ...
    def ask(self, addresses: Sequence[str], port: int, path: str) -> list[Any]: ...
    def accepts(self, address: str, port: int) -> bool: ...
    def publish(
        self, address: str, port: int, routes: Mapping[str, Callable[[], object]]
    ) -> Callable[[], None]: ...


class Firewall(Protocol):
    def load(self, layout: Layout, launch: Launch, peers: Iterable[str]) -> None: ...
    def unload(self) -> None: ...


class Rank(Protocol):
    def start(self) -> None: ...
    def pid(self) -> int: ...
    def stop(self) -> None: ...
    def is_running(self, pid: int) -> bool: ...
    def how_it_ended(self) -> str: ...
    def activity(self) -> Activity: ...
    def cache_times(self, layout: Layout) -> list[float]: ...
    def journal(self, since: float, until: float | None) -> str: ...


class Engine(Protocol):
    def complete(self, layout: Layout, launch: Launch, timeout: float) -> None: ...
    def warm_up(self, layout: Layout, launch: Launch, timeout: float) -> None: ...
    def answers(self, layout: Layout, launch: Launch, timeout: float) -> list[Answer]: ...
    def speed(self, layout: Layout, launch: Launch, timeout: float) -> Speed: ...
    def progress_marks(self, layout: Layout, launch: Launch, timeout: float) -> list[str]: ...
    def running_requests(self, layout: Layout, launch: Launch, timeout: float) -> int: ...


class Units(Protocol):
    def installed(self) -> dict[str, str]: ...
    def watching(self) -> bool: ...


@dataclass(frozen=True)
class Machine:
    layout: Layout
    clock: Clock
    disk: WatchedDisk
    network: Network
    firewall: Firewall
    rank: Rank
    engine: Engine
    units: Units
    spawn: Callable[[Callable[[], None]], None]  # runs a function in the background
    new_token: Callable[[], str]
    log: Callable[[str], None]


def takes_machine(function: Callable[..., object]) -> bool:
    """Whether a function that the controller calls gets a machine first. The others get the layout."""
    return next(iter(function.__annotations__.values()), None) is Machine
