"""The unit `sparkfleet-watch`. It runs this node's rank exactly while the head holds this node's ticket.

The head takes tickets only when all four nodes are idle and set to the same deployment. So ranks start
together, and ranks of different releases never meet, whatever became of the controller.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import api, report
from sparkfleet_runtime.node.serving.head import Head, is_compiling
from sparkfleet_runtime.node.serving.launch import own_rank, wants_firewall
from sparkfleet_runtime.node.serving.parts import real_machine
from sparkfleet_runtime.node.serving.report import Report
from sparkfleet_runtime.node.state import Deployment, Policy

_FIREWALL_SECONDS = 60  # another service's reload may flush every table


class Watchdog:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.layout = machine, machine.layout
        self.own = report.load(machine.disk)
        self.own.ticket = self.own.ticket or machine.new_token()
        self._shown = replace(self.own)
        self._head: Head | None = None
        self._publisher: Callable[[], None] | None = None
        self._walled: tuple[Policy, int] | None = None

    def tick(self) -> float:
        """Returns the seconds until the next."""
        try:
            wanted = state.read(self.layout, self.machine.disk)
            deployment, policy = state.active(wanted), wanted["policy"]
            if (token := deployment["token"] if deployment else None) != self.own.token:
                self._leave(token)
            if deployment and policy:
                self._tend(deployment, policy, on_trial=bool(wanted["trial"]))
        except (SparkfleetError, OSError) as error:
            if self.own.pid is None:
                self.own.trouble = f"cannot start: {error}"
        self._show()
        changing = self.own.token and self.own.pid is None and self.own.phase != "down"
        return 0.1 if changing and not self.own.trouble else 1

    def _leave(self, token: str | None) -> None:
        self._stop()
        if self._head:
            self._head.close()
        if self._publisher:
            self._publisher()
        self._head = self._publisher = self._walled = None
        self.own = Report(token, self.machine.new_token())
        self._show()

    def _tend(self, deployment: Deployment, policy: Policy, on_trial: bool) -> None:
        own = self.own
        if own.pid is None:
            own.trouble = None
        elif not own.trouble and not self.machine.rank.is_running(own.pid):
            own.trouble = self.machine.rank.how_it_ended()
        self._wall(deployment, policy)
        self._join(deployment)
        if self._head:
            self._head.decide(own, policy, on_trial)
            self._follow(own.tickets)
        # A head that does not answer may only be restarting its watchdog.
        elif fields := self.machine.network.ask(
            deployment["addresses"][:1], deployment["watch_port"], "/report"
        )[0]:
            self._follow(report.parse(fields).tickets)

    def _wall(self, deployment: Deployment, policy: Policy) -> None:
        due = (policy, int(self.machine.clock.monotonic() // _FIREWALL_SECONDS))
        if self._walled != due:
            if wants_firewall(self.machine.network, policy):
                self.machine.firewall.load(self.layout, deployment, policy["peers"])
            else:
                self.machine.firewall.unload()
            self._walled = due

    def _join(self, deployment: Deployment) -> None:
        if not self._publisher:
            number = self.own.rank = own_rank(self.machine.network, deployment)
            routes = {
                "/report": lambda: asdict(self._shown),
                "/compiling": lambda: is_compiling(self.machine),
            }
            self._publisher = self.machine.network.publish(
                deployment["addresses"][number], deployment["watch_port"], routes
            )
            self._head = Head(self.machine, deployment) if number == 0 else None

    def _follow(self, tickets: list[str]) -> None:
        own = self.own
        if (own.ticket in tickets) == (own.pid is not None):
            return
        self._show()  # so that the others start or stop meanwhile
        if own.pid is None:
            own.started = self.machine.clock.time()
            self.machine.disk.remove(api.DRAIN_FILE)
            own.pid = self.machine.rank.start()
        else:
            self._stop()
            own.ticket, own.pid, own.trouble = self.machine.new_token(), None, None

    def _stop(self) -> None:
        with suppress(SparkfleetError):
            self.machine.rank.stop()

    def _show(self) -> None:
        if self.own != self._shown:
            self._shown = replace(self.own)
            report.save(self.machine.disk, self.own)
            self.machine.log(_describe(self.own))


def _describe(own: Report) -> str:
    """One line for the journal."""
    parts = ["stopped" if not own.token else own.trouble or (f"rank is pid {own.pid}" if own.pid else "idle")]
    if own.phase != "waiting" or own.waiting_for:
        parts.append(f"cluster {own.phase}" + (f" for {own.waiting_for}" if own.waiting_for else ""))
    if own.reason and own.phase != "serving":
        parts.append(f"failure {own.failures}: {own.reason}")
    return "; ".join(parts)


def run(machine: Machine) -> None:
    watchdog, disk, layout = Watchdog(machine), machine.disk, machine.layout
    code, record = disk.version(layout.agent), layout.root / "state.json"
    # When a deploy replaces the agent, systemd starts the new one.
    while disk.version(layout.agent) == code:
        known = disk.version(record)
        # A switch's downtime runs from the moment that the record changes.
        disk.await_change(record, known, watchdog.tick())


def main(layout: Layout, arguments: list[str]) -> None:
    run(real_machine(layout))
