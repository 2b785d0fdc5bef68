"""This node's own part: its rank, its firewall, and the report that tells of both."""

import hashlib
import json

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import drain, report, staged
from sparkfleet_runtime.node.serving.launch import wants_firewall
from sparkfleet_runtime.node.serving.report import Ran
from sparkfleet_runtime.node.state import Deployment, Launch, Policy

_FIREWALL_SECONDS = 60  # another service's reload may flush every table
_RETRY_SECONDS = 5
_FULL_BYTES = 64 << 20


class Keeper:
    def __init__(self, machine: Machine) -> None:
        self.own = report.load(machine.disk)
        self.shown = self.own.copy()
        self.changed_at = machine.clock.monotonic()
        self.own["ticket"] = self.own["ticket"] or machine.new_token()
        self._machine = machine
        self._walled_for: tuple[Launch, Policy] | None = None
        self._wall_due = 0.0

    def show(self) -> None:
        if self.own == self.shown:
            return
        line = report.describe(self.own)
        if line != report.describe(self.shown):
            self._machine.log(line)
        report.save(self._machine.disk, self.own)
        self.shown = self.own.copy()
        self.changed_at = self._machine.clock.monotonic()

    def take_up(self, token: str | None) -> None:
        """The rank ends first, so that the report never names another deployment than the one that runs."""
        self._stop_rank()
        before, own = self.own, report.blank()
        own["token"] = token
        own["ticket"] = before["ticket"]
        own["rank"] = before["rank"]
        own["walled"] = before["walled"]
        own["ran_before"] = before["ran_before"]
        own["restarts"] = before["restarts"]
        if before["token"] and before["started"]:
            ended = self._machine.clock.time()
            own["ran_before"] = Ran(token=before["token"], started=before["started"], ended=ended)
        self.own = own
        self._walled_for = None

    def look_at_rank(self) -> None:
        own, rank = self.own, self._machine.rank
        if own["pid"] is None or own["trouble"]:
            return
        own["pid"] = own["pid"] or rank.pid()
        if rank.is_running(own["pid"]):
            return
        try:
            own["trouble"] = rank.how_it_ended()
        except SparkfleetError:
            own["trouble"] = "has ended"
        if self._machine.disk.free_bytes(self._machine.layout.cache) < _FULL_BYTES:
            own["trouble"] = f"{own['trouble']}, and its disk is full"
            own["excused"] = True

    def follow(self, deployment: Deployment, tickets: list[str], may_start: bool) -> None:
        """Runs the rank exactly while the head holds this node's ticket."""
        own = self.own
        if own["ticket"] not in tickets and own["pid"] is not None:
            self.show()  # so that the others stop meanwhile
            self._stop_rank()
        elif own["ticket"] in tickets and own["pid"] is None and may_start:
            self._start_rank(deployment)

    def wall(self, launch: Launch, policy: Policy) -> None:
        """Raises only if these rules were never loaded. If they were, they are most likely still there."""
        now = self._machine.clock.monotonic()
        if self._walled_for == (launch, policy) and now < self._wall_due:
            return
        ports = [launch["api_port"], launch["master_port"], launch["watch_port"]]
        settings = hashlib.sha256(
            json.dumps([launch["addresses"], ports, policy["peers"]]).encode()
        ).hexdigest()
        self.own["warning"] = None
        if wants_firewall(self._machine.network, policy):
            self._load_firewall(launch, policy, settings)
        else:
            self._machine.firewall.unload()
            self.own["walled"] = None
        self._walled_for = (launch, policy)
        self._wall_due = now + (_RETRY_SECONDS if self.own["warning"] else _FIREWALL_SECONDS)

    def _load_firewall(self, launch: Launch, policy: Policy, settings: str) -> None:
        try:
            self._machine.firewall.load(self._machine.layout, launch, policy["peers"])
        except SparkfleetError as error:
            if self.own["walled"] != settings:
                raise
            self.own["warning"] = str(error)
        self.own["walled"] = settings

    def _start_rank(self, deployment: Deployment) -> None:
        own = self.own
        own["started"] = self._machine.clock.time()
        own["loaded"] = staged.mark_versions(self._machine, deployment)
        # From here on the rank may run, even if this watchdog is killed or systemctl reports a failure.
        own["pid"] = 0
        self.show()
        drain.end(self._machine)
        try:
            self._machine.rank.start()
            own["pid"] = self._machine.rank.pid()
        except SparkfleetError as error:
            own["trouble"] = f"could not be started: {error}"
            own["excused"] = True

    def _stop_rank(self) -> None:
        self._machine.rank.stop()
        own = self.own
        own["ticket"] = self._machine.new_token()
        own["pid"] = None
        own["trouble"] = None
        own["excused"] = False
