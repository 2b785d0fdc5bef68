"""The unit `sparkfleet-watch`. It runs this node's rank exactly while the head holds this node's ticket.

The head takes tickets only when all four nodes are idle and set to the same deployment. So ranks start
together, and ranks of different releases never meet, whatever became of the controller.
"""

import secrets
import time
from dataclasses import asdict, replace

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import firewall, rank, report
from sparkfleet_runtime.node.serving.head import Head
from sparkfleet_runtime.node.serving.launch import own_rank, wants_firewall
from sparkfleet_runtime.node.serving.report import Publisher, Report
from sparkfleet_runtime.node.state import Deployment, Policy

_FIREWALL_SECONDS = 60  # another service's reload may flush every table


class Watchdog:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.own = report.load()
        self._shown = replace(self.own)
        self._head: Head | None = None
        self._publisher: Publisher | None = None
        self._walled: tuple[Policy, int] | None = None

    def tick(self) -> float:
        """Returns the seconds until the next."""
        try:
            wanted = state.read(self.layout)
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
        rank.stop(self.layout)
        for part in (self._head, self._publisher):
            if part:
                part.close()
        self._head = self._publisher = self._walled = None
        self.own = Report(token)
        self._show()

    def _tend(self, deployment: Deployment, policy: Policy, on_trial: bool) -> None:
        own = self.own
        if own.pid is None:
            own.trouble = None
        elif not own.trouble and not rank.is_running(own.pid):
            own.trouble = rank.how_it_ended()
        self._wall(deployment, policy)
        self._join(deployment)
        if self._head:
            self._head.decide(own, policy, on_trial)
            self._follow(own.tickets)
        # A head that does not answer may only be restarting its watchdog.
        elif fields := report.ask(deployment["addresses"][0], deployment["watch_port"], "/report"):
            self._follow(report.parse(fields).tickets)

    def _wall(self, deployment: Deployment, policy: Policy) -> None:
        due = (policy, int(time.monotonic() // _FIREWALL_SECONDS))
        if self._walled != due:
            if wants_firewall(policy):
                firewall.load(self.layout, deployment, policy["peers"])
            else:
                firewall.unload()
            self._walled = due

    def _join(self, deployment: Deployment) -> None:
        if not self._publisher:
            number = self.own.rank = own_rank(deployment)
            routes = {
                "/report": lambda: asdict(self._shown),
                "/compiling": lambda: rank.is_compiling(self.layout),
            }
            self._publisher = Publisher(deployment["addresses"][number], deployment["watch_port"], routes)
            self._head = Head(self.layout, deployment) if number == 0 else None

    def _follow(self, tickets: list[str]) -> None:
        own = self.own
        if (own.ticket in tickets) == (own.pid is not None):
            return
        self._show()  # so that the others start or stop meanwhile
        if own.pid is None:
            own.started = time.time()
            own.pid = rank.start()
        else:
            rank.stop(self.layout)
            own.ticket, own.pid, own.trouble = secrets.token_hex(8), None, None

    def _show(self) -> None:
        if self.own != self._shown:
            self._shown = replace(self.own)
            report.save(self.own)
            print(_describe(self.own))


def _describe(own: Report) -> str:
    """One line for the journal."""
    parts = ["stopped" if not own.token else own.trouble or (f"rank is pid {own.pid}" if own.pid else "idle")]
    if own.phase != "waiting" or own.waiting_for:
        parts.append(f"cluster {own.phase}" + (f" for {own.waiting_for}" if own.waiting_for else ""))
    if own.reason and own.phase != "serving":
        parts.append(f"failure {own.failures}: {own.reason}")
    return "; ".join(parts)


def main(layout: Layout, arguments: list[str]) -> None:
    watchdog, code = Watchdog(layout), layout.agent.stat().st_ino
    # When a deploy replaces the agent, systemd starts the new one.
    while layout.agent.stat().st_ino == code:
        before = state.version(layout)
        due = watchdog.tick() + time.monotonic()
        # A switch's downtime runs from the moment that the record changes.
        while time.monotonic() < due and state.version(layout) == before:
            time.sleep(0.1)
