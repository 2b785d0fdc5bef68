"""What the controller asks of a node about metrics and the user's command."""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.monitoring.config import Config, config_file, key_file
from sparkfleet_runtime.node.process import run, tail
from sparkfleet_runtime.node.serving import network, notifier, units, user_command

UNIT = "sparkfleet-metrics.service"
UNIT_FILE = Path("/etc/systemd/system", UNIT)
_START_SECONDS = 60
_UNIT_TEXT = """\
[Unit]
Description=Prometheus metrics of this sparkfleet node
After=network.target
StartLimitIntervalSec=0

[Service]
ExecStart={agent} monitoring.exporter
SyslogIdentifier=sparkfleet-metrics
Restart=always
RestartSec=2
# It can write nothing. As a user of its own, it is not behind the ranks' firewall and cannot signal them.
DynamicUser=yes
# For the state, the keys and the certificate.
SupplementaryGroups={group}
CapabilityBoundingSet=
RestrictAddressFamilies=AF_INET AF_INET6 AF_NETLINK AF_UNIX
MemoryMax=256M
# It tells of low memory, so it should not be the first to go.
OOMScoreAdjust=-500

[Install]
WantedBy=multi-user.target
"""


class Names(TypedDict):
    cluster: str
    host: str


class MonitoringStatus(TypedDict):
    unit: str | None
    config: Config | None
    key: str | None  # its sha256
    command: str | None  # its sha256
    names: Names | None


def survey(machine: Machine) -> MonitoringStatus:
    layout = machine.layout
    key = _read(machine, key_file(layout))
    command = _read(machine, notifier.command_file(layout))
    return MonitoringStatus(
        unit=_read(machine, UNIT_FILE),
        config=_read_json(machine, config_file(layout)),
        key=None if key is None else digest(key),
        command=None if command is None else digest(command),
        names=_read_json(machine, notifier.names_file(layout)),
    )


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def unit_text(layout: Layout) -> str:
    return _UNIT_TEXT.format(agent=units.agent_command(layout), group=USER)


def is_exporting(layout: Layout) -> bool:
    shown = units.show(UNIT, "ActiveState", "UnitFileState")
    # When a deploy has just replaced the agent, systemd is about to start the new one.
    is_restarting = shown["ActiveState"] == "activating" and units.show(UNIT, "Result")["Result"] == "success"
    return shown["UnitFileState"] == "enabled" and (shown["ActiveState"] == "active" or is_restarting)


def set_key(layout: Layout, key: str) -> None:
    """The exporter reads it for each request."""
    files.write(key_file(layout), key, 0o640, USER)


def start_metrics(layout: Layout, config: Config) -> None:
    files.write(config_file(layout), json.dumps(config))
    files.write(UNIT_FILE, unit_text(layout))
    run(["systemctl", "enable", UNIT])  # which reloads the units too
    since = f"--since=@{time.time():.6f}"
    run(["systemctl", "restart", UNIT])
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config["host"], config["host"])
    deadline = time.monotonic() + _START_SECONDS
    while not network.accepts(address, config["port"]):
        if units.show(UNIT, "Result")["Result"] != "success" or time.monotonic() > deadline:
            run(["journalctl", "--sync"], check=False)
            log = run(["journalctl", f"--unit={UNIT}", since, "--output=cat"], check=False).stdout
            raise SparkfleetError(f"{UNIT} did not start:{tail(log)}")
        time.sleep(0.1)


def remove_metrics(layout: Layout) -> None:
    if UNIT_FILE.exists():
        run(["systemctl", "disable", "--now", UNIT])
        UNIT_FILE.unlink()
        run(["systemctl", "daemon-reload"])
    _remove(layout, config_file(layout), key_file(layout))


def is_valid_command(layout: Layout, command: str) -> bool:
    return user_command.is_valid(command)


def set_command(machine: Machine, command: str, names: Names) -> None:
    """The watchdog takes it up by itself."""
    files.write(notifier.names_file(machine.layout), json.dumps(names), disk=machine.disk)
    files.write(notifier.command_file(machine.layout), command, 0o600, disk=machine.disk)


def remove_command(layout: Layout) -> None:
    _remove(layout, notifier.command_file(layout), notifier.names_file(layout), notifier.last_file(layout))


def _remove(layout: Layout, *paths: Path) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
    with suppress(OSError):  # The other half may still be in use.
        config_file(layout).parent.rmdir()


def _read(machine: Machine, path: Path) -> str | None:
    try:
        return machine.disk.read(path).decode(errors="replace")
    except OSError:
        return None


def _read_json(machine: Machine, path: Path) -> Any:
    """One that is damaged is written again."""
    try:
        return json.loads(_read(machine, path) or "")
    except ValueError:
        return None
