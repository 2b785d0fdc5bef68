"""Starting and ending the unit `sparkfleet-fusions`, and telling how far it is."""

import os
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import files, fusions
from sparkfleet_runtime.node.builds import store
from sparkfleet_runtime.node.fusions import FusionsStatus, Outcome
from sparkfleet_runtime.node.fusions_build import order, progress, steps
from sparkfleet_runtime.node.fusions_build.order import Work
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run
from sparkfleet_runtime.node.serving import units

UNIT = "sparkfleet-fusions.service"
AGAIN = 75  # the exit status that asks systemd for another start
IDLE_BYTES = 256 << 20
_FILE = Path("/etc/systemd/system", UNIT)
_TEXT = """\
[Unit]
Description=Builds and verifies sparkfleet's ARM fusions
Wants=network-online.target
After=network-online.target sparkfleet-watch.service
ConditionPathExists={order}
StartLimitIntervalSec=0

[Service]
Type=exec
ExecStart={agent} fusions_build.worker
SyslogIdentifier=sparkfleet-fusions
Restart=on-failure
RestartSec=1
SuccessExitStatus={again}
RestartForceExitStatus={again} SIGHUP SIGINT SIGTERM
# An error of its own would only come again.
RestartPreventExitStatus=1
# Whatever a compiler had begun is compiled again.
KillSignal=SIGKILL
# The build raises this to the memory that is spare when it begins.
MemoryMax={idle}
MemorySwapMax=0
OOMScoreAdjust=1000
OOMPolicy=kill
Nice=19
CPUWeight=1
IOSchedulingClass=idle
IOWeight=1

[Install]
WantedBy=multi-user.target
"""
# These describe the login, which ends with the deploy.
_OF_THE_SESSION = ("DBUS_", "SSH_", "SUDO_", "TEMP", "TMP", "XDG_RUNTIME", "XDG_SESSION")


class BuildStatus(TypedDict):
    inputs: str
    running: bool
    waiting_for: str | None
    step: str | None
    count: str | None  # the compiler's, as in "412/1630"


class Survey(FusionsStatus):
    build: BuildStatus | None
    has_objects: bool  # whether a compilation has left its work folder


def survey(layout: Layout) -> Survey:
    # First, so that a build that ends meanwhile shows as under way or as done, and never as neither.
    build = _status(layout)
    return {**fusions.survey(layout), "build": build, "has_objects": steps.has_objects(layout)}


def begin(layout: Layout, work: Work) -> None:
    """Takes the place of any build under way, and keeps what that has compiled of the same source."""
    _stop()
    store.reserve(layout, order.store_keys(work))
    steps.drop_objects(layout, kept=[compilation["key"] for compilation in work["compilations"]])
    steps.drop_unfinished(layout, kept=work["record"]["id"])
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OF_THE_SESSION)}
    order.write(layout, work, inherited)
    resume(layout)


def resume(layout: Layout) -> None:
    progress.clear()
    files.write(_FILE, _render(layout))
    run(["systemctl", "enable", UNIT])  # which reloads the units too
    run(["systemctl", "start", "--no-block", UNIT])


def cancel(layout: Layout) -> None:
    """Ends the build, and frees the disk that it took. Its downloads stay."""
    _stop()
    steps.drop_objects(layout, kept=[])
    steps.drop_unfinished(layout, kept=None)
    close(layout)


def abandon(layout: Layout, failure: Outcome) -> None:
    """For a build that could not be handed over. One from earlier inputs must not go on in its place."""
    _stop()
    fusions.remember(layout, failure)
    close(layout)


def close(layout: Layout) -> None:
    """Without its order the unit starts no more, at a boot either."""
    order.path(layout).unlink(missing_ok=True)
    store.reserve(layout, [])
    progress.clear()


def cap_memory(size: int) -> None:
    run(["systemctl", "set-property", "--runtime", UNIT, f"MemoryMax={size}"])


def _stop() -> None:
    if _FILE.exists():
        run(["systemctl", "stop", UNIT])


def _status(layout: Layout) -> BuildStatus | None:
    work = order.read(layout)
    if not work:
        return None
    shown = units.show(UNIT, "ActiveState", "Job")
    running = shown["ActiveState"] in ("active", "activating", "deactivating") or bool(shown.get("Job"))
    if not running and not order.path(layout).exists():
        return None
    notes = progress.load()
    step, lines = progress.last_step(Path(notes["log"])) if notes["log"] else (None, [])
    return BuildStatus(
        inputs=work["inputs"],
        running=running,
        waiting_for=notes["waiting_for"],
        step=step,
        count=progress.last_count(lines),
    )


def _render(layout: Layout) -> str:
    # The ranks' units know how to quote the agent's command.
    watch = next(line for line in units.render(layout)[units.WATCH].splitlines() if "ExecStart=" in line)
    agent = watch.removeprefix("ExecStart=").removesuffix(" serving.watch")
    path = str(order.path(layout)).replace("%", "%%")
    return _TEXT.format(order=path, agent=agent, again=AGAIN, idle=IDLE_BYTES)
