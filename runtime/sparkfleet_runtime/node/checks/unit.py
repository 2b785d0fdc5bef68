"""Runs one check as a transient unit, with the user and the limits of `sparkfleet-serve`."""

import json
import os
import re
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import disk, files, masking
from sparkfleet_runtime.node.builds import stamps
from sparkfleet_runtime.node.builds.stamps import Outcome
from sparkfleet_runtime.node.checks.order import DRAFTER, FOLDER, MODEL, ORDER, OUTCOME, Order, Subject
from sparkfleet_runtime.node.checks.survey import reserve
from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.process import errors_in, essentials, run, tail
from sparkfleet_runtime.node.serving import firewall, network, units
from sparkfleet_runtime.node.serving.launch import taken_up, wants_firewall
from sparkfleet_runtime.node.state import Launch, Policy

UNIT = "sparkfleet-check.service"
_LAST_LINES = 15
_BENIGN = "Tokenizer not available"
_ERROR = re.compile(r"\w*(Error|Exception): .{1,200}")


class Ports(TypedDict):
    master_port: int
    api_port: int


class KeptLog(TypedDict):
    path: str
    first_error: str | None


def free_ports(layout: Layout) -> Ports:
    with socket.socket() as master, socket.socket() as api:
        master.bind(("", 0))
        api.bind(("", 0))
        return {"master_port": master.getsockname()[1], "api_port": api.getsockname()[1]}


def ensure_firewall(layout: Layout, launch: Launch, policy: Policy) -> None:
    """The firewall's rules go by user, so those of a serving model cover the checks too."""
    launch, policy = taken_up(units.layout_in_use(layout), disk) or (launch, policy)
    if wants_firewall(network, policy):
        firewall.load(layout, launch, policy["peers"])
    else:
        firewall.unload()


def start(layout: Layout, check: str, launch: Launch, rank: int, subject: Subject, hold: str | None) -> None:
    _clear()
    serving = not hold and taken_up(units.layout_in_use(layout), disk)
    order = Order(
        check=check,
        launch=launch,
        rank=rank,
        workload=subject["workload"],
        flags=subject.get("flags", []),
        agent=os.getpid(),
        reserve=reserve(check, launch["device"]) if serving else 0,
        hold=hold,
    )
    files.write(ORDER, json.dumps(order), 0o640, USER)  # the environment may hold secrets
    files.write(MODEL / "config.json", json.dumps(subject["model"]))
    if subject["drafter"]:
        files.write(DRAFTER / "config.json", json.dumps(subject["drafter"]))
    files.write(OUTCOME, "", 0o660, USER)
    files.write(_log(layout, check), "", 0o640)
    own = [
        f"StandardOutput=append:{_log(layout, check)}",
        "OOMScoreAdjust=1000",
        f"Nice={10 * bool(serving)}",
    ]
    options = [f"--property={setting}" for setting in (*units.service_settings(layout), *own)]
    paths = [str(path).replace("$", "$$") for path in (layout.agent, layout.root)]
    worker = ["/usr/bin/python3", "-I", "-B", "-u", *paths, "checks.worker"]
    run(["systemd-run", f"--unit={UNIT}", "--collect", "--quiet", *options, *worker])


def outcome(layout: Layout, wait: float) -> Outcome | None:
    """None if it is still running after `wait` seconds."""
    deadline = time.monotonic() + wait
    while not files.read(OUTCOME) and time.monotonic() < deadline:
        time.sleep(0.05)
    running = units.show(UNIT, "ActiveState")["ActiveState"] == "active"
    if text := files.read(OUTCOME):
        found: Outcome = json.loads(text)
        return found
    return None if running else Outcome(state="failed", text="it was killed, or did not start", backend=None)


def record_pass(layout: Layout, check: str, launch: Launch, subject: Subject, passed: Outcome) -> None:
    """The controller calls this once every node has passed, which no node can tell by itself."""
    stamps.record(layout, launch, check, passed, subject)


def excerpt(layout: Layout, check: str, launch: Launch) -> str:
    shown = essentials(_log_lines(layout, check, launch), _LAST_LINES)
    return f"{_log(layout, check)}:" + tail("\n".join(shown), len(shown)) if shown else ""


def first_error(layout: Layout, check: str, launch: Launch) -> str | None:
    errors = errors_in(_log_lines(layout, check, launch), _ERROR)
    return errors[0].rstrip(". ") if errors else None


def set_aside(layout: Layout, check: str, name: str, launch: Launch) -> KeptLog:
    """Moves the log out of the next attempt's way."""
    error = first_error(layout, check, launch)
    with suppress(FileNotFoundError):
        _log(layout, check).replace(_log(layout, name))
    return KeptLog(path=str(_log(layout, name)), first_error=error)


def stop(layout: Layout) -> None:
    _clear()
    if not taken_up(units.layout_in_use(layout), disk):
        firewall.unload()


def _clear() -> None:
    run(["systemctl", "stop", UNIT], check=False)
    shutil.rmtree(FOLDER, ignore_errors=True)


def _log(layout: Layout, check: str) -> Path:
    return layout.logs / f"check-{check}.log"


def _log_lines(layout: Layout, check: str, launch: Launch) -> list[str]:
    text = files.read(_log(layout, check)) or ""
    lines = masking.masked(text, masking.in_variables(launch["env"])).splitlines()
    # vLLM complains that it cannot try the chat template, which is as it should be.
    return [line for line in lines if _BENIGN not in line]
