"""How a removal begins and ends. The record goes last, since a run after a killed one goes by it."""

import time
from contextlib import suppress
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files, lock
from sparkfleet_runtime.node.layout import RUN, Layout
from sparkfleet_runtime.node.process import run
from sparkfleet_runtime.node.removal import (
    accounts,
    configuration,
    erasing,
    lock_file,
    own_records,
    ports,
    roots,
)
from sparkfleet_runtime.node.system import before, root

UNIT = "sparkfleet-remove.service"
_AGENT = RUN / "agent.pyz"
_FAREWELL_SECONDS = 3  # for the controller to close its connections to the other hosts


def begin(layout: Layout, root_paths: list[str]) -> None:
    """Notes what only the units and the accounts show of the roots, since those are about to go."""
    layouts = [Layout(Path(path)) for path in root_paths]
    try:
        _note(layouts)
    except OSError:
        # The disk may be full, and that may be the reason for the removal.
        for found in layouts:
            roots.make_room(found)
        _note(layouts)


def give_ports_back(layout: Layout) -> None:
    ports.give_back()


def end(layout: Layout) -> None:
    """The lock stays until its holder leaves."""
    configuration.remove_folders()
    mounted = erasing.mounts()
    for path in RUN.glob("*"):
        if path != lock.PATH:
            erasing.erase(path, mounted)
    own_records.delete()


def end_alone(layout: Layout, agent: bytes) -> None:
    """Has a unit give the ports back and end the removal, once the deploy has let go of the lock."""
    files.write(_AGENT, agent)
    # It may be waiting still, after a run that came just before this one.
    run(["systemctl", "stop", UNIT], check=False)
    command = ["/usr/bin/python3", "-I", "-B", "-u", str(_AGENT), "/", "removal.course"]
    run(["systemd-run", f"--unit={UNIT}", "--collect", "--quiet", *command])


def main(layout: Layout, arguments: list[str]) -> None:
    while not _has_locked(layout):
        continue
    # A deploy that came in between may have set the host up again.
    if not accounts.ours():
        time.sleep(_FAREWELL_SECONDS)
        ports.give_back()
        end(layout)
    lock_file.drop_if_alone()


def _has_locked(layout: Layout) -> bool:
    """It waits for a while."""
    with suppress(SparkfleetError):
        lock.acquire(layout, f"{UNIT}, which ends a removal")
        return True
    return False


def _note(layouts: list[Layout]) -> None:
    with before.changing() as record:
        record["roots"] = sorted({*record["roots"], *(str(found.root) for found in layouts)})
    for found in layouts:
        # A root from before the claim is known by files that go early.
        if not root.is_claimed(found):
            root.claim(found)
