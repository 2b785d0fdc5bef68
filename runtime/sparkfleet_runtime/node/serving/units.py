"""The two systemd units. Only the watchdog starts at boot: it alone knows when a rank may."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.process import run

SERVE, WATCH = "sparkfleet-serve.service", "sparkfleet-watch.service"
_FOLDER = Path("/etc/systemd/system")
NEEDRESTART = "/etc/needrestart/conf.d/sparkfleet.conf"
_UNITS = {
    SERVE: """\
[Unit]
Description=vLLM rank, started by sparkfleet-watch
StartLimitIntervalSec=0

[Service]
Type=exec
User={user}
ExecStart={agent} serving.launch
SyslogIdentifier=sparkfleet-serve
# RDMA pins memory.
LimitMEMLOCK=infinity
LimitNOFILE=524288
PrivateTmp=yes
ProtectSystem=full
# That makes /usr and /etc read-only, and the root may lie there.
ReadWritePaths={cache}
# Requests have drained by then, and a rank whose peers have gone may never end by itself.
KillSignal=SIGKILL
# Its shared memory would outlive it.
RemoveIPC=yes
""",
    WATCH: """\
[Unit]
Description=Starts, watches and restarts the sparkfleet cluster
After=network.target
StartLimitIntervalSec=0

[Service]
ExecStart={agent} serving.watch
SyslogIdentifier=sparkfleet-watch
Restart=always
RestartSec=1
OOMScoreAdjust=-900

[Install]
WantedBy=multi-user.target
""",
}
# Written also where needrestart is not installed, since it may be later.
_NO_RESTARTS = """\
# After an update of a library, needrestart would restart one rank alone, and so stop the whole cluster.
$nrconf{override_rc}{qr(^sparkfleet-)} = 0;
"""


def render(layout: Layout) -> dict[str, str]:
    """The text of each file, by the unit's name or by its path."""
    agent = agent_command(layout)
    cache = _quoted(f"-{layout.cache}")
    texts = {name: text.format(user=USER, agent=agent, cache=cache) for name, text in _UNITS.items()}
    return texts | {NEEDRESTART: _NO_RESTARTS}


def agent_command(layout: Layout) -> str:
    """As a unit spells it. The name of one of the agent's modules follows."""
    return f"/usr/bin/python3 -I -B -u {_argument(layout.agent)} {_argument(layout.root)}"


def root_in(unit: str) -> str | None:
    """The root is the last word before the agent's module."""
    for line in unit.splitlines():
        if line.startswith("ExecStart=") and line.endswith(" serving.watch"):
            with suppress(ValueError):
                return shlex.split(line)[-2].replace("%%", "%").replace("$$", "$")
    return None


def layout_in_use(otherwise: Layout) -> Layout:
    """That of the units, which differs from the inventory's after `sparkfleet_root` was changed."""
    root = root_in(installed()[WATCH])
    return Layout(Path(root)) if root else otherwise


def service_settings(layout: Layout) -> list[str]:
    """A rank's user and limits, as properties for systemd-run, which expands no specifiers."""
    section = render(layout)[SERVE].partition("[Service]")[2]
    return re.findall(r"^(?!Exec)\w+=.*", section.replace("%%", "%"), re.MULTILINE)


def installed() -> dict[str, str]:
    return {name: files.read(_FOLDER / name) or "" for name in (*_UNITS, NEEDRESTART)}


def watching() -> bool:
    shown = show(WATCH, "ActiveState", "UnitFileState", "NeedDaemonReload")
    return shown == {"ActiveState": "active", "UnitFileState": "enabled", "NeedDaemonReload": "no"}


def install(layout: Layout) -> None:
    """A running rank is left alone, and the restarted watchdog takes it over."""
    for name, text in render(layout).items():
        files.write(_FOLDER / name, text)
    run(["systemctl", "enable", WATCH])  # which reloads the units too
    run(["systemctl", "restart", WATCH])


def show(unit: str, *properties: str) -> dict[str, str]:
    listing = run(["systemctl", "show", f"--property={','.join(properties)}", unit]).stdout
    return dict(line.split("=", 1) for line in listing.splitlines())


def _argument(path: Path) -> str:
    """systemd expands variables in a command, and in no other setting."""
    return _quoted(str(path)).replace("$", "$$")


def _quoted(text: str) -> str:
    escaped = re.sub(r'[\\"]', r"\\\g<0>", text).replace("%", "%%")
    return f'"{escaped}"'
