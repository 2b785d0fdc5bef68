"""What roles hand to later roles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.models import Model
from sparkfleet.remote.node import Node


@dataclass(frozen=True)
class Value:
    """What a role hands to later ones."""

    cluster: Cluster


Kind = TypeVar("Kind", bound=Value)


class Values(Protocol):
    """What earlier roles have handed on. The `Run` that a role is given is one."""

    def find(self, kind: type[Kind], cluster: Cluster) -> Kind | None:
        """The latest of that kind."""


@dataclass(frozen=True)
class StagedRelease(Value):
    id: str
    repaired: bool = False  # so ranks that run it have loaded other code


@dataclass(frozen=True)
class StagedArtifact(Value):
    identify: Callable[[], str | None]  # None until the files have been hashed


@dataclass(frozen=True)
class KnownModel(Value):
    describe: Callable[[], Model]  # A model on the Hub is known better once it has been downloaded.


@dataclass(frozen=True)
class KnownDrafter(Value):
    """Another model that drafts. `artifacts.sync` puts it on the nodes."""

    identify: Callable[[], str | None]  # None until a drafter on the Hub has been downloaded
    config: dict[str, Any]
    weight_bytes: int


@dataclass(frozen=True)
class Network(Value):
    rendezvous: dict[str, str]  # each node's address, by name
    routes: dict[tuple[str, str], list[str]]  # (from, to): the latter's addresses on subnets that both share
    ring: bool = False
    sources: frozenset[str] = frozenset()  # other addresses that calls to a rendezvous address may come from


@dataclass(frozen=True)
class Cell(Value):
    """One entry of the status table."""

    node: Node
    column: str
    text: str
    ok: bool = True
    detail: str = ""  # printed below the table
