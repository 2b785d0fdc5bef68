"""The unit `sparkfleet-watch`, which alone starts and stops this node's rank.

Rank 0 announces a deployment, and the workers take it up if they hold it. The ranks start only when all
nodes are idle and have taken it up. So ranks of different launches never meet, with a controller or without.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import copies, state
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import decide, health, notifier, report, trial
from sparkfleet_runtime.node.serving.decide import Verdict
from sparkfleet_runtime.node.serving.head import Head
from sparkfleet_runtime.node.serving.keeper import Keeper
from sparkfleet_runtime.node.serving.launch import own_rank
from sparkfleet_runtime.node.serving.parts import real_machine
from sparkfleet_runtime.node.state import Deployment, Policy, State

_TICK_SECONDS = 1
# A switch's downtime runs while the watchdogs find each other, so they look more often after a change.
_QUICK_TICK_SECONDS = 0.1
_QUICK_SECONDS = 2
_RESTART_SECONDS = 5  # that a watchdog may be away when systemd starts it anew
_FAREWELL_SECONDS = 30  # for which a stopped node still answers


class Watchdog:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._keeper = Keeper(machine)
        self._notifier = notifier.Notifier(machine)
        self._obstacles: list[str] = []  # of this tick
        self._state: State | None = None  # the last that could be read
        self._unreadable: str | None = None
        self._files = (machine.layout.state, copies.spare_of(machine.layout.state))
        self._versions: list[int | None] = []
        self._read_at = 0.0
        self._place: tuple[list[str], int] | None = None  # at which the report is published
        self._unpublish: Callable[[], None] | None = None
        self._head: Head | None = None
        self._verdict: Verdict | None = None
        self._open_trial: Deployment | None = None
        self._judged: str | None = None
        self._heard_head = machine.clock.monotonic()
        self._reached_engine = self._heard_head

    def tick(self) -> float:
        """Returns the seconds until the next."""
        self._obstacles = []
        self._read_state()
        with self._noting_obstacles():
            self._keeper.look_at_rank()
            # With no record to go by, a rank that runs is left alone.
            if self._state:
                self._tend(self._state)
        own = self._keeper.own
        own["obstacle"] = self._obstacles[0] if self._obstacles else None
        with suppress(OSError):  # The next tick tries again.
            self._keeper.show()
        if self._state:
            with suppress(OSError):
                self._notifier.tick(self._state, own.copy())
        changed_at = self._read_at
        if own["pid"] is None:
            changed_at = max(changed_at, self._keeper.changed_at)
        is_changing = self._machine.clock.monotonic() - changed_at < _QUICK_SECONDS
        return _QUICK_TICK_SECONDS if is_changing else _TICK_SECONDS

    @contextmanager
    def _noting_obstacles(self) -> Iterator[None]:
        try:
            yield
        except (SparkfleetError, OSError) as error:
            self._obstacles.append(str(error))
            self._keeper.own["obstacle"] = self._obstacles[0]

    def _read_state(self) -> None:
        with self._noting_obstacles():
            versions = [self._machine.disk.version(path) for path in self._files]
            if versions != self._versions:
                stored = state.inspect(self._machine.layout, self._machine.disk)
                self._versions = versions
                self._read_at = self._machine.clock.monotonic()
                self._state = stored.state or self._state
                self._unreadable = None if stored.state else stored.damage[0]
            if self._unreadable:
                raise SparkfleetError(self._unreadable)

    def _tend(self, stored: State) -> None:
        self._log_missed_verdict(stored)
        # A trial meets at the same place as the launch to which it would go back.
        latest = state.active(stored)
        if not latest:
            self._stand_down(stored)
            return
        self._publish(latest)
        if self._keeper.own["rank"] == 0:
            self._lead(stored)
        else:
            self._follow(stored, latest)

    def _stand_down(self, stored: State) -> None:
        """Nodes that have left the inventory learn of a stop only from the report."""
        # The deploy that stops the cluster may have replaced the watchdog that had published it.
        if stored["current"] and self._keeper.own["rank"] is not None and not self._place:
            with suppress(SparkfleetError, OSError):
                self._publish(stored["current"])
        self._keeper.own["rank"] = None
        self._take_up(None)
        if self._machine.clock.monotonic() - self._read_at > _FAREWELL_SECONDS:
            self._withdraw()

    def _lead(self, stored: State) -> None:
        settled = self._settled(stored)
        deployment = state.active(settled)
        self._take_up(deployment)
        if not deployment:
            return
        policy = state.policy_for(settled, deployment)
        self._prepare(deployment, policy)
        own, terms = self._keeper.own, settled["terms"]
        self._head = self._head or Head(self._machine, deployment)
        is_held = bool(terms) and trial.is_held(self._machine, deployment["token"])
        failure = self._head.decide(own, policy, on_trial=bool(terms), is_held=is_held)
        if terms and failure:
            # A trial gets one chance.
            trial.close(self._machine, decide.failed(deployment["token"], failure.reason, failure.ranks))
        elif terms and own["phase"] == "serving" and self._judged != deployment["token"]:
            self._judged = deployment["token"]
            self._machine.spawn(partial(trial.judge, self._machine, deployment, terms, settled["current"]))
        self._keeper.follow(deployment, own["tickets"], may_start=not self._obstacles)

    def _settled(self, stored: State) -> State:
        if not stored["trial"]:
            return stored
        token, verdict = stored["trial"]["token"], self._verdict
        if not verdict or verdict["token"] != token or verdict["outcome"] == "open":
            verdict = self._verdict = trial.look(self._machine, token) or decide.forgotten(token)
            self._open_trial = stored["trial"] if verdict["outcome"] == "open" else None
            self._log_verdict(stored["trial"], verdict)
        return decide.settled(stored, verdict)

    def _log_missed_verdict(self, stored: State) -> None:
        """A controller may take a verdict into the state between two ticks."""
        tried = self._open_trial
        if not tried or (stored["trial"] and stored["trial"]["token"] == tried["token"]):
            return
        self._open_trial = None
        if verdict := trial.look(self._machine, tried["token"]):
            self._log_verdict(tried, verdict)

    def _log_verdict(self, tried: Deployment, verdict: Verdict) -> None:
        if verdict["outcome"] != "open":
            line = f"the trial of release {tried['release']} has ended as {verdict['outcome']}"
            self._machine.log(": ".join(filter(None, (line, verdict["reason"]))))

    def _follow(self, stored: State, latest: Deployment) -> None:
        [fields] = self._machine.network.ask(latest["addresses"][:1], latest["watch_port"], "/report")
        head = report.parse(fields) if fields else None
        now = self._machine.clock.monotonic()
        if head:
            self._heard_head = now
        elif now - self._heard_head > _RESTART_SECONDS:
            # Rank 0 may still hear this node, and must not wait for a rank that never gets its ticket.
            where = f"{latest['addresses'][0]}:{latest['watch_port']}"
            self._obstacles.append(f"rank 0's watchdog cannot be reached at {where}")
        deployment = state.find(stored, (head or self._keeper.own)["token"])
        self._take_up(deployment)
        policy = state.policy_for(stored, deployment or latest)
        self._prepare(deployment or latest, policy)
        if deployment and head:
            self._keeper.follow(deployment, head["tickets"], may_start=not self._obstacles)
        elif deployment and self._keeper.own["pid"] is not None and self._is_head_gone(deployment, policy):
            self._keeper.follow(deployment, [], may_start=False)

    def _is_head_gone(self, deployment: Deployment, policy: Policy) -> bool:
        """While rank 0's engine can be reached, it is only its watchdog that is silent."""
        now = self._machine.clock.monotonic()
        if now - max(self._heard_head, self._reached_engine) <= policy["hang_timeout"] / 2:
            return False
        if self._machine.network.accepts(deployment["addresses"][0], deployment["master_port"]):
            self._reached_engine = now
            return False
        return True

    def _prepare(self, deployment: Deployment, policy: Policy) -> None:
        """What fails here keeps the rank from starting, but not the watchdog from watching."""
        with self._noting_obstacles():
            self._keeper.wall(deployment, policy)

    def _take_up(self, deployment: Deployment | None) -> None:
        token = deployment["token"] if deployment else None
        if token == self._keeper.own["token"]:
            return
        self._keeper.take_up(token)
        if self._head:
            self._head.close()
        self._head = None

    def _publish(self, latest: Deployment) -> None:
        place = state.place_of(latest)
        if place == self._place and self._keeper.own["rank"] is not None:
            return
        self._withdraw()
        rank = own_rank(self._machine.network, latest)
        routes: dict[str, Callable[[], object]] = {
            "/report": lambda: self._keeper.shown,
            "/doing": partial(health.doing, self._machine),
            notifier.ROUTE: lambda: self._notifier.word(self._state, self._keeper.shown),
        }
        self._unpublish = self._machine.network.publish(
            latest["addresses"][rank], latest["watch_port"], routes
        )
        self._place = place
        self._keeper.own["rank"] = rank

    def _withdraw(self) -> None:
        if self._unpublish:
            self._unpublish()
        self._place = self._unpublish = None
        self._keeper.own["rank"] = None


def run(machine: Machine) -> None:
    disk, layout = machine.disk, machine.layout
    code = disk.version(layout.agent)
    watchdog = Watchdog(machine)
    # When a deploy replaces the agent, systemd starts the new one.
    while disk.version(layout.agent) == code:
        known = disk.version(layout.state)
        disk.await_change(layout.state, known, watchdog.tick())


def main(layout: Layout, arguments: list[str]) -> None:
    run(real_machine(layout))
