"""Letting running requests finish. The guard turns new ones away while a flag is fresh."""

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving.api import DRAIN_FILE
from sparkfleet_runtime.node.state import Launch

_FRESH_SECONDS = 10


def drain(machine: Machine, launch: Launch, limit: float) -> int:
    """Returns how many requests outlasted the limit."""
    deadline = machine.clock.monotonic() + limit
    while True:
        files.write(DRAIN_FILE, str(machine.clock.monotonic()), disk=machine.disk)
        try:
            running = machine.engine.running_requests(machine.layout, launch, 5)
        except SparkfleetError:
            return 0  # nothing is being served
        if not running or machine.clock.monotonic() > deadline:
            return running
        machine.clock.sleep(0.2)


def is_draining(machine: Machine) -> bool:
    try:
        return machine.clock.monotonic() - float(machine.disk.read(DRAIN_FILE)) < _FRESH_SECONDS
    except (FileNotFoundError, ValueError):
        return False


def end_if_abandoned(machine: Machine) -> None:
    """The guard goes by the wall clock. If that is set back, it would refuse requests until it catches up."""
    if machine.disk.version(DRAIN_FILE) is not None and not is_draining(machine):
        end(machine)


def end(machine: Machine) -> None:
    machine.disk.remove(DRAIN_FILE)
