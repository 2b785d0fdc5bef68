"""What a role is: a function from settings and observations to the changes that are missing."""

import getpass
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import gevent

from sparkfleet import console
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Kind, Value
from sparkfleet.remote.node import Node


@dataclass(frozen=True)
class Cost:
    """What a change takes on each of its nodes. A plan ends with the sum."""

    download_bytes: int | None = 0  # None if their number is not known beforehand
    copy_bytes: int = 0  # from the controller, or from another node
    build: bool = False
    restart: bool = False  # of serving
    reboot: bool = False
    start: bool = False  # of serving, where nothing serves
    stop: bool = False  # of serving, which then stays stopped


@dataclass(frozen=True)
class Change:
    """One node's changes run in order, beside other nodes'. A change to several nodes runs alone."""

    nodes: Sequence[Node]
    summary: str
    action: Callable[[], object]
    diff: str = ""
    disk_bytes: int = 0  # that it needs on each of its nodes
    cost: Cost = Cost()


@dataclass(frozen=True)
class Problem:
    """Stops the deploy before any change, unless `check` is in the node's sparkfleet_skip_checks."""

    node: Node | None
    check: str | None
    message: str


@dataclass(frozen=True)
class Note:
    """A line of the printed plan that needs no action."""

    text: str
    diff: str = ""
    routine: bool = False  # It tells of what stays as it is, so only -v and --json show it.


@dataclass(frozen=True)
class Conclusion:
    """Printed when the run ends, unless the plan that holds it has been replaced by then."""

    text: str


Item = Change | Problem | Note | Conclusion | Value


@dataclass
class Run:
    clusters: list[Cluster]
    dry: bool
    items: list[Item] = field(default_factory=list)  # of the roles planned so far
    unchecked: list[str] = field(default_factory=list)  # the titles of roles that a closed vault has stopped
    exit_status: int | None = None  # set by a role that reports

    say = staticmethod(console.say)
    warn = staticmethod(console.warn)
    # A switch takes these from its run too, so that a simulator can hand in its own.
    conclude = staticmethod(console.conclude)
    now = staticmethod(time.monotonic)
    wall_clock = staticmethod(time.time)
    sleep = staticmethod(gevent.sleep)

    @staticmethod
    def operator() -> str:
        """Who runs the deploy."""
        return f"{getpass.getuser()}@{socket.gethostname()}"

    def new_token(self) -> str:
        return secrets.token_hex(8)

    @property
    def nodes(self) -> list[Node]:
        return [node for cluster in self.clusters for node in cluster.nodes]

    def find(self, kind: type[Kind], cluster: Cluster) -> Kind | None:
        found = (item for item in reversed(self.items) if isinstance(item, kind) and item.cluster is cluster)
        return next(found, None)

    def changes(self, node: Node) -> list[Change]:
        return [item for item in self.items if isinstance(item, Change) and node in item.nodes]

    def skips(self, problem: Problem) -> bool:
        nodes = [problem.node] if problem.node else self.nodes
        return all(problem.check in node.settings.skip_checks for node in nodes)


Planner = Callable[[Run], Iterable[Item]]


@dataclass(frozen=True)
class Role:
    title: str
    plan: Planner
    needs_all: bool  # whether an unreachable host stops it
    needs_settings: bool  # whether a closed vault, or a mistake in a setting or the stack, stops it
    needs_profile: bool  # whether a remembered profile that cannot be read stops it
    owns_output: bool = False  # whether standard output is its data, so that nothing else may go there
    needs_version: bool = False  # whether an install that is too old is refused, though it needs no settings


def role(
    title: str,
    *,
    needs_all: bool = True,
    needs_settings: bool = True,
    needs_profile: bool = True,
    owns_output: bool = False,
    needs_version: bool = False,
) -> Callable[[Planner], Role]:
    """Makes a role of a planner, which looks at the nodes, compares, and yields what is missing.

    A planner changes nothing itself, since a dry run calls it too.

        @role("Tools")
        def tools(run: Run) -> Iterator[Item]:
            for node in run.nodes:
                found = node.call(base.survey, ["rsync"])
                if found["missing_packages"]:
                    yield Change([node], "install rsync", node.action(apt.install, ["rsync"]))
    """
    return lambda planner: Role(
        title, planner, needs_all, needs_settings, needs_profile, owns_output, needs_version
    )
