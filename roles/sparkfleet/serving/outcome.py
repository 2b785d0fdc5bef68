"""What an owner's later operations can learn of a cluster. It is what the nodes say when the operation runs.

    cluster = outcome.cluster()
    server.shell(commands="systemctl reload nginx", _if=lambda: cluster.switched)

Importing this module has `apply` note what serves before its first change. Other runs are spared that.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar, cast

from gevent.lock import Semaphore
from pyinfra.api.exceptions import DeployError
from pyinfra.api.state import State
from pyinfra.context import ctx_host, ctx_state

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release import apply, command_line
from sparkfleet.serving.sighting import Sighting
from sparkfleet.site import secrets
from sparkfleet.site.purpose import Purpose
from sparkfleet.site.vaulted import Secret
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.wording import some

Kind = TypeVar("Kind")

_UNKNOWN = "(known after the deploy)"


class _Asked(Generic[Kind]):
    """An attribute that is read from the nodes.

    Without -y, pyinfra tries each operation beforehand to see whether it would change something, and
    discards its commands. If roles are still to change the hosts, that try gets `stand_in`.
    """

    def __init__(self, stand_in: object) -> None:
        self._stand_in = stand_in

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, outcome: "Outcome", owner: type) -> Kind:
        state = ctx_state.get()
        if not state.is_executing:
            if not ctx_host.get().current_op_hash:
                raise DeployError(
                    f"The cluster's {self._name} is not known yet: pyinfra reads a whole deploy before it "
                    f"runs the first operation. Ask in `_if=lambda: cluster.{self._name}`, in a function "
                    "for python.call, or in a template that is given the cluster."
                )
            if _has_changes_ahead(state):
                return cast(Kind, self._stand_in)
        try:
            return cast(Kind, _lookout(state).answer(outcome.name, self._name))
        except SparkfleetError as error:
            raise DeployError(secrets.masked(f"{outcome.name}: {self._name} is not known. {error}")) from None


@dataclass(frozen=True)
class Outcome:
    name: str
    hosts: tuple[str, ...]  # by rank, as the inventory has them

    serves = _Asked[bool](True)
    switched = _Asked[bool](True)
    # These are None for a cluster that has never served. A stopped one has those of its last launch.
    url = _Asked[str | None](_UNKNOWN)
    address = _Asked[str | None](_UNKNOWN)
    port = _Asked[int | None](0)
    is_loopback = _Asked[bool | None](False)
    served_name = _Asked[str | None](_UNKNOWN)
    release = _Asked[str | None](_UNKNOWN)
    model = _Asked[str | None](_UNKNOWN)
    model_name = _Asked[str | None](_UNKNOWN)
    model_source = _Asked[str | None](_UNKNOWN)
    profile = _Asked[str | None](_UNKNOWN)
    api_key = _Asked[Secret | None](Secret("the API key", "(a key that is known after the deploy)"))


def clusters() -> list[Outcome]:
    """Those that have a host within --limit."""
    command_line.take_over()
    try:
        return _lookout(ctx_state.get()).outcomes()
    except SparkfleetError as error:
        raise DeployError(secrets.masked(str(error))) from None


def cluster(name: str | None = None) -> Outcome:
    """The one of that name, or else the current host's. On a host that is no Spark, it is the only one."""
    found = {outcome.name: outcome for outcome in clusters()}
    if not found:
        raise DeployError("This run has no Spark that could tell what it serves. Check --limit.")
    if name is not None:
        if name not in found:
            raise DeployError(f"This run has no cluster {name}, only {some(found)}. Check it, and --limit.")
        return found[name]
    host = ctx_host.get().name
    candidates = [outcome for outcome in found.values() if host in outcome.hosts] or list(found.values())
    if len(candidates) > 1:
        raise DeployError(f"{host} is in no cluster. Name one of {some(found)}, or use outcome.clusters().")
    return candidates[0]


class _Lookout:
    """All hosts of an operation share one look at the nodes."""

    def __init__(self, state: State) -> None:
        self._calls = apply.calls_of(state)
        self._looking = Semaphore()
        self._outcomes: list[Outcome] | None = None
        self._before: dict[str, Sighting] | None = None
        self._now: dict[str, Sighting] = {}
        self._operation: str | None = None  # for which `_now` was made

    def outcomes(self) -> list[Outcome]:
        with self._looking:
            if self._outcomes is None:
                self._outcomes = [Outcome(found.name, tuple(found.members)) for found in self._reach()]
        return list(self._outcomes)

    def note_before(self) -> None:
        # If a node cannot be asked, the roles will say so.
        try:
            self._before = self._look()
        except SparkfleetError:
            self._before = {}

    def answer(self, cluster: str, attribute: str) -> Any:
        operation = ctx_host.get().executing_op_hash
        with self._looking:
            if not self._now or operation != self._operation:
                self._now = self._look()
                self._operation = operation
            now = self._now[cluster]
        if attribute == "switched":
            return self._calls.has_begun and self._tokens_before(cluster) != now.tokens
        return getattr(now, attribute)

    def _tokens_before(self, cluster: str) -> list[str]:
        if self._before is None:
            raise SparkfleetError("Import sparkfleet.serving.outcome at the top of the deploy.")
        if cluster not in self._before:
            raise SparkfleetError("Its nodes did not say what they served when this run began.")
        return self._before[cluster].tokens

    def _look(self) -> dict[str, Sighting]:
        return {found.name: Sighting(found) for found in self._reach()}

    def _reach(self) -> list[Cluster]:
        # What runs counts, whatever the inventory says by now, and also with the vault closed.
        return self._calls.fleet.clusters(Purpose.STOP)


_lookout = cache(_Lookout)


def _has_changes_ahead(state: State) -> bool:
    for deploy in apply.calls_of(state).deploys:
        if not deploy.read_only and (deploy.is_forecast or any(step.changes for step in deploy.steps)):
            return True
    return False


apply.before_changes.append(lambda: _lookout(ctx_state.get()).note_before())
