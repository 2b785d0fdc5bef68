"""What the controller asks of a node about serving."""

from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import masking, state
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.machine import Machine, Speed
from sparkfleet_runtime.node.process import essentials
from sparkfleet_runtime.node.serving import keys, report, staged, tls, trial, units
from sparkfleet_runtime.node.serving.report import Report
from sparkfleet_runtime.node.state import Deployment, Launch, State

_LAST_LINES = 20


class OtherRoot(TypedDict):
    path: str
    is_stopped: bool


class ServingStatus(TypedDict):
    state: State  # empty if there is none, or if no copy can be read
    damage: list[str]
    watch: Report
    watching: bool
    units: dict[str, str]
    other_root: OtherRoot | None  # from which the units run, if not from the one that was asked for
    running: bool
    outdated: bool  # whether the rank's release or artifact was repaired after it started
    key: str | None  # the sha256 of the API's main key
    keys: keys.Held
    certificate: tls.Held | None


def survey(machine: Machine) -> ServingStatus:
    stored = state.inspect(machine.layout, machine.disk)
    wanted = stored.state or state.empty()
    own = report.load(machine.disk)
    running = bool(own["pid"] and machine.rank.is_running(own["pid"]))
    launch = state.find(wanted, own["token"]) if running and own["loaded"] else None
    installed = machine.units.installed()
    key = keys.main_key(machine.layout, machine.disk)
    return ServingStatus(
        state=wanted,
        # A proof matters only until the state has taken it in.
        damage=stored.damage + (trial.damage(machine) if wanted["trial"] else []),
        watch=own,
        watching=machine.units.watching(),
        units=installed,
        other_root=_other_root(machine, installed[units.WATCH]),
        running=running,
        outdated=bool(launch and staged.mark_versions(machine, launch) != own["loaded"]),
        key=None if key is None else keys.digest(key),
        keys=keys.held(machine),
        certificate=tls.held(machine),
    )


def watch_report(machine: Machine) -> Report:
    return report.load(machine.disk)


def reports_at(machine: Machine, addresses: list[str], port: int) -> list[Report | None]:
    """Asks the watchdogs of other nodes."""
    answers = machine.network.ask(addresses, port, "/report")
    return [report.parse(fields) if fields else None for fields in answers]


def own_addresses(machine: Machine, addresses: list[str]) -> list[str]:
    return list(filter(machine.network.is_own, addresses))


def record(machine: Machine, wanted: State) -> None:
    state.write(machine.layout, wanted, machine.disk)


def forget(machine: Machine) -> None:
    """The node then belongs to no cluster. Its releases and artifacts stay."""
    state.erase(machine.layout, machine.disk)
    machine.rank.stop()


def stop_rank(machine: Machine) -> None:
    machine.rank.stop()


def speed(machine: Machine, launch: Launch, timeout: float) -> Speed:
    return machine.engine.speed(machine.layout, launch, timeout)


def noise(machine: Machine, serving: Deployment, timeout: float) -> float:
    return machine.engine.noise(machine.layout, serving, serving["answers"], timeout)


def log(machine: Machine, token: str | None) -> list[str]:
    """Returns what the rank logged when it last ran that deployment, if the watchdog still knows."""
    own = report.load(machine.disk)
    before = own["ran_before"]
    if own["token"] == token and own["started"]:
        text = machine.rank.journal(own["started"], None)
    elif before and before["token"] == token:
        text = machine.rank.journal(before["started"], before["ended"])
    else:
        return []
    return essentials(masking.masked(text, secrets_of(machine)).splitlines(), _LAST_LINES)


def _other_root(machine: Machine, unit: str) -> OtherRoot | None:
    root = units.root_in(unit)
    if not root or Path(root) == machine.layout.root:
        return None
    stored = state.read(Layout(Path(root)), machine.disk)
    return OtherRoot(path=root, is_stopped=stored["wanted"] == "stopped")


def secrets_of(machine: Machine) -> list[str]:
    """An engine may print its environment. They are masked here, before a line is cut short."""
    found = list(keys.accepted(machine.layout, machine.disk).values())
    with suppress(OSError):
        found.append(machine.disk.read(machine.layout.secrets / "metrics-key").decode(errors="replace"))
    for deployment in state.deployments(state.read(machine.layout, machine.disk)):
        found += masking.in_variables(deployment["env"])
        found += masking.in_arguments(deployment["args"])
    return found
