"""What has passed on this node, and what may run beside the model that it serves."""

import re
from typing import TypedDict

from sparkfleet_runtime.node import disk, files
from sparkfleet_runtime.node.builds import releases, stamps
from sparkfleet_runtime.node.builds.stamps import ALL_REDUCE, BACKEND, CHECKS, ENGINE, FLAGS, Outcome
from sparkfleet_runtime.node.checks.order import Subject
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import network, rank, report, units
from sparkfleet_runtime.node.serving.launch import taken_up, wants_firewall
from sparkfleet_runtime.node.state import Launch, Policy, parallelism
from sparkfleet_runtime.node.system import facts
from sparkfleet_runtime.wording import amount

GIB = 1 << 30
# Estimates, by device. On a GPU the engine's is for the compilers that it starts.
_NEEDS = {
    "cuda": {BACKEND: 6 * GIB, ALL_REDUCE: 4 * GIB, ENGINE: 18 * GIB},
    "cpu": {BACKEND: GIB, ALL_REDUCE: GIB, ENGINE: 4 * GIB},
}
_SMALL_MODEL = {"cuda": 24 * GIB, "cpu": 0}  # which the ranks of a stage share
_RESERVE = {"cuda": 4 * GIB, "cpu": GIB}


class CheckResults(TypedDict):
    passed: dict[str, Outcome]
    obstacles: dict[str, str]  # why a check cannot run just now
    backend: str  # that the rank would be told to use
    running: str | None  # the backend that the running rank was told to use


def survey(layout: Layout, launch: Launch, policy: Policy, subject: Subject) -> CheckResults:
    built = releases.is_built(layout, launch["release"])
    found = {check: stamps.find(layout, launch, check, subject) for check in CHECKS if built}
    return CheckResults(
        passed={check: stamp for check, stamp in found.items() if stamp},
        obstacles={check: why for check in CHECKS if (why := _obstacle(layout, launch, policy, check))},
        backend=stamps.backend(layout, launch),
        running=_running_backend(),
    )


def reserve(check: str, device: str) -> int:
    """The bytes that stay free beside a serving model. `flags` cannot be put off, so it gets more room."""
    return GIB // 2 if check == FLAGS else _RESERVE[device]


def _obstacle(layout: Layout, launch: Launch, policy: Policy, check: str) -> str | None:
    running = taken_up(units.layout_in_use(layout), disk)
    if check == FLAGS or not running:
        return None
    serving, walls = running
    needed = _need(launch, check) + reserve(check, launch["device"])
    if (free := facts.meminfo()["MemAvailable"]) < needed:
        return f"it needs {amount(needed)} beside the serving model, and {amount(free)} are free"
    # The firewall is the watchdog's while ranks run.
    is_walled = wants_firewall(network, walls)
    admitted = not is_walled or {*serving["addresses"], *walls["peers"]} >= {*launch["addresses"]}
    if check != BACKEND and (not admitted or wants_firewall(network, policy) > is_walled):
        return "the serving model's firewall does not suit the new settings"
    return None


def _need(launch: Launch, check: str) -> int:
    need = _NEEDS[launch["device"]][check]
    if check == ENGINE:
        need += _SMALL_MODEL[launch["device"]] // parallelism(launch).tensor
    return need


def _running_backend() -> str | None:
    pid = report.load(disk)["pid"]
    variables = files.read(f"/proc/{pid}/environ") if pid and rank.is_running(pid) else None
    found = re.search(r"(?:^|\0)SPARKFLEET_BACKEND=(\w+)", variables or "")
    return found[1] if found else None
