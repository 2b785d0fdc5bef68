"""What the controller asks of a node about serving."""

import hashlib
from contextlib import suppress
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files, masking, state
from sparkfleet_runtime.node.layout import MARK, USER
from sparkfleet_runtime.node.machine import Machine, Speed
from sparkfleet_runtime.node.process import essentials
from sparkfleet_runtime.node.serving import api, report, staged
from sparkfleet_runtime.node.state import Answer, Launch, State

_LAST_LINES = 20


class ServingStatus(TypedDict):
    state: State
    watch: report.Fields
    watching: bool
    units: dict[str, str]
    running: bool
    outdated: bool  # whether the rank's release or artifact was repaired after it started
    key: str | None  # the API key's sha256


def survey(machine: Machine) -> ServingStatus:
    wanted, own = state.read(machine.layout, machine.disk), report.load(machine.disk)
    running = bool(own.pid and machine.rank.is_running(own.pid))
    launch = state.active(wanted)
    folders = staged.folders(machine.layout, launch) if launch and running else []
    marks = [machine.disk.version(folder / MARK) for folder in folders]
    key = _key(machine)
    return ServingStatus(
        state=wanted,
        watch=report.fields_of(own),
        watching=machine.units.watching(),
        units=machine.units.installed(),
        running=running,
        outdated=any(mark is None or mark / 1e9 > own.started for mark in marks),
        key=None if key is None else key_digest(key),
    )


def watch_report(machine: Machine) -> report.Fields:
    return report.fields_of(report.load(machine.disk))


def record(machine: Machine, wanted: State) -> None:
    state.write(machine.layout, wanted, machine.disk)


def stop_rank(machine: Machine) -> None:
    with suppress(SparkfleetError):
        machine.rank.stop()


def complete(machine: Machine, launch: Launch, timeout: float) -> None:
    machine.engine.complete(machine.layout, launch, timeout)


def answers(machine: Machine, launch: Launch, timeout: float) -> list[Answer]:
    return machine.engine.answers(machine.layout, launch, timeout)


def speed(machine: Machine, launch: Launch, timeout: float) -> Speed:
    return machine.engine.speed(machine.layout, launch, timeout)


def drain(machine: Machine, launch: Launch, limit: float) -> int:
    """Turns new requests away, and waits for the running ones. Returns how many outlasted the limit."""
    deadline = machine.clock.monotonic() + limit
    while True:
        files.write(api.DRAIN_FILE, "", disk=machine.disk)
        try:
            running = machine.engine.running_requests(machine.layout, launch, 5)
        except SparkfleetError:
            return 0  # nothing is being served
        if not running or machine.clock.monotonic() > deadline:
            return running
        machine.clock.sleep(0.1)


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def set_key(machine: Machine, key: str | None) -> None:
    if key is None:
        machine.disk.remove(api.key_file(machine.layout))
    else:
        files.write(api.key_file(machine.layout), key, 0o640, USER, machine.disk)


def _key(machine: Machine) -> str | None:
    try:
        return machine.disk.read(api.key_file(machine.layout)).decode(errors="replace")
    except OSError:
        return None


def log(machine: Machine) -> list[str]:
    """Returns the lines that the rank has logged since its last start."""
    text = machine.rank.journal(report.load(machine.disk).started, None)
    return essentials(masking.masked(text, _secrets(machine)).splitlines(), _LAST_LINES)


def _secrets(machine: Machine) -> list[str]:
    """An engine may print its environment. They are masked here, before a line is cut short."""
    stored = state.read(machine.layout, machine.disk)
    found = [_key(machine) or ""]
    for deployment in filter(None, (stored["trial"], stored["current"], stored["previous"])):
        found += masking.in_variables(deployment["env"])
        found += masking.in_arguments(deployment["args"])
    return found
