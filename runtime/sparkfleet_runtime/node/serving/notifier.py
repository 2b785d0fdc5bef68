"""The watchdog's part that runs the user's command. It works in the background, so that it delays nothing."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import records
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import notices
from sparkfleet_runtime.node.serving.notices import Last, Peer, Word
from sparkfleet_runtime.node.serving.report import Report
from sparkfleet_runtime.node.state import Deployment, State

ROUTE = "/notice"
_FORMAT = 1
_LONGEST_REASON = 500


def command_file(layout: Layout) -> Path:
    return layout.secrets / "notify-command"


def names_file(layout: Layout) -> Path:
    """What the inventory calls the cluster and this host."""
    return layout.root / "monitoring/names.json"


def last_file(layout: Layout) -> Path:
    """It outlives a boot, so that the end of an outage is told after a power cut too."""
    return layout.root / "monitoring/notice.json"


def tell(machine: Machine, event: str, reason: str) -> None:
    """Raises if the command fails."""
    assert machine.run_command, "this machine can run no command"
    command = machine.disk.read(command_file(machine.layout)).decode()
    names = json.loads(machine.disk.read(names_file(machine.layout)))
    # A reason may quote the engine.
    one_line = "".join(filter(str.isprintable, " ".join(reason.split())))
    variables = {
        "SPARKFLEET_EVENT": event,
        "SPARKFLEET_CLUSTER": names["cluster"],
        "SPARKFLEET_HOST": names["host"],
        "SPARKFLEET_REASON": one_line[:_LONGEST_REASON],
    }
    machine.run_command(command, variables)


class Notifier:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._command_file = command_file(machine.layout)
        self._last: Last | None = None  # None while there is no command
        self._is_busy = False
        self._first_asked: dict[str, float] = {}  # by address
        self._heard: dict[str, float] = {}

    def word(self, stored: State | None, own: Report) -> Word | None:
        latest = stored and _latest(stored)
        if not (stored and latest and self._last):
            return None
        return Word(last=self._last, addresses=latest["addresses"], stopped=notices.is_stopped(stored, own))

    def tick(self, stored: State, own: Report) -> None:
        if self._is_busy:
            return
        if self._machine.disk.version(self._command_file) is None:
            self._last = None
            self._first_asked.clear()
            self._heard.clear()
            return
        self._last = self._last or self._load()
        self._is_busy = True
        self._machine.spawn(partial(self._look, stored, own))

    def _look(self, stored: State, own: Report) -> None:
        try:
            mine, latest = self.word(stored, own), _latest(stored)
            if not (mine and latest):
                return
            peers = [] if mine["stopped"] else self._ask_peers(latest, own["rank"])
            decision = notices.decide(mine, own, peers)
            # Kept only afterwards: if this node dies meanwhile, another must speak.
            if decision.reason:
                self._tell(decision.last["event"], decision.reason)
            if decision.last != self._last:
                self._keep(decision.last)
        finally:
            self._is_busy = False

    def _ask_peers(self, latest: Deployment, own_rank: int | None) -> list[Peer]:
        others = {rank: address for rank, address in enumerate(latest["addresses"]) if rank != own_rank}
        words = self._machine.network.ask(list(others.values()), latest["watch_port"], ROUTE)
        now = self._machine.clock.monotonic()
        peers = []
        for (rank, address), word in zip(others.items(), words, strict=True):
            first_asked = self._first_asked.setdefault(address, now)
            if word:
                self._heard[address] = now
            silent_seconds = now - self._heard.get(address, first_asked)
            peers.append(Peer(rank, word or None, silent_seconds, was_heard=address in self._heard))
        return peers

    def _tell(self, event: str, reason: str) -> None:
        try:
            tell(self._machine, event, reason)
        except (SparkfleetError, OSError, ValueError, KeyError) as error:
            self._machine.log(f"sparkfleet_notify_command failed for the event {event}: {error}")
        else:
            self._machine.log(f"sparkfleet_notify_command ran for the event {event}")

    def _load(self) -> Last:
        try:
            record = records.read(last_file(self._machine.layout), _FORMAT, disk=self._machine.disk)
            return Last(serial=record["serial"], event=record["event"])
        except (OSError, KeyError, records.Damaged, records.NewerFormat):
            return notices.nothing_yet()

    def _keep(self, last: Last) -> None:
        self._last = last
        with suppress(OSError):  # With a full disk, memory and the peers have to do.
            record = {"format": _FORMAT, **last}
            records.write(last_file(self._machine.layout), record, disk=self._machine.disk)


def _latest(stored: State) -> Deployment | None:
    return stored["trial"] or stored["current"]
