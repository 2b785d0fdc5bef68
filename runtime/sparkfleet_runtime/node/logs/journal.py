"""Entries of the journal, with their times by the controller's clock."""

import json
import os
import subprocess
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import process
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.logs import text
from sparkfleet_runtime.node.serving.units import SERVE, WATCH

Unit = Literal["rank", "watchdog", "kernel"]

OURS: list[Unit] = ["rank", "watchdog"]
_BATCH = 5000
# For each unit, what it printed and what systemd said of it. No other process can forge these fields.
_MATCHES: dict[Unit, list[list[str]]] = {
    "rank": [[f"_SYSTEMD_UNIT={SERVE}"], ["_PID=1", f"UNIT={SERVE}"]],
    "watchdog": [[f"_SYSTEMD_UNIT={WATCH}"], ["_PID=1", f"UNIT={WATCH}"]],
    "kernel": [["_TRANSPORT=kernel"]],
}
_FIELDS = "MESSAGE,UNIT,_SYSTEMD_UNIT,_TRANSPORT,_PID"

_Fields = dict[str, Any]


class Clocks(TypedDict):
    """A reading of this node's two clocks, or what to add to each to get the controller's time."""

    boot: str
    realtime: float
    monotonic: float


class Position(TypedDict):
    boot: str
    cursor: str | None  # of the last entry that was read; None before the boot's first


class Entry(TypedDict):
    time: float
    boot: str
    cursor: str
    unit: Unit
    pid: int
    lines: list[str]


class Batch(TypedDict):
    entries: list[Entry]  # oldest first
    is_cut: bool  # whether there are more


def clocks(layout: Layout) -> Clocks:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip().replace("-", "")
    return Clocks(boot=boot, realtime=time.time(), monotonic=time.monotonic())


def end(layout: Layout) -> Position:
    """Where our units' entries end just now."""
    if newest := _newest(_selection(OURS)):
        return Position(boot=newest["_BOOT_ID"], cursor=newest["__CURSOR"])
    return Position(boot=clocks(layout)["boot"], cursor=None)


def end_of_boot(layout: Layout, offsets: Clocks, boot: str) -> float | None:
    """The time of the last entry of any program."""
    newest = _newest([f"_BOOT_ID={boot}"])
    return _time(newest, offsets) if newest else None


def before(
    layout: Layout, offsets: Clocks, units: list[Unit], cursor: str | None, since: float, most: int
) -> Batch:
    """The newest entries up to the cursor's own, or up to the end."""
    secrets = text.secrets_of(layout)
    entries: list[Entry] = []
    with closing(_read(["--reverse", *_selection(units)], cursor)) as found:
        for fields in found:
            if _time(fields, offsets) < since:
                break
            if len(entries) == most:
                return Batch(entries=entries[::-1], is_cut=True)
            entries.append(_entry(fields, offsets, secrets))
    return Batch(entries=entries[::-1], is_cut=False)


def after(layout: Layout, offsets: Clocks, position: Position) -> Batch:
    """Our units' next entries.

    Each boot is read by itself. After a power cut the journal may hand out a cursor's number again, and
    a clock that starts too early would put the new boot's entries before the cursor.
    """
    secrets = text.secrets_of(layout)
    entries: list[Entry] = []
    for boot in _boots_from(position["boot"], offsets["boot"]):
        cursor = position["cursor"] if boot == position["boot"] else None
        with closing(_read(_selection(OURS, f"_BOOT_ID={boot}"), cursor)) as found:
            for fields in found:
                if len(entries) == _BATCH:
                    return Batch(entries=entries, is_cut=True)
                # --after-cursor would skip an entry even if the cursor's own is gone.
                if fields["__CURSOR"] != cursor:
                    entries.append(_entry(fields, offsets, secrets))
    return Batch(entries=entries, is_cut=False)


def _boots_from(first: str, current: str) -> list[str]:
    if first == current:
        return [current]
    listing = process.run(["journalctl", "--list-boots", "--quiet"], check=False).stdout
    boots = [line.split()[1] for line in listing.splitlines() if line.strip()]
    between = boots[boots.index(first) :] if first in boots else []
    return [*(boot for boot in between if boot != current), current]


def _selection(units: Sequence[Unit], *also: str) -> list[str]:
    words = []
    for unit in units:
        for match in _MATCHES[unit]:
            words += ["+", *match, *also]
    return words[1:]


def _newest(selection: list[str]) -> _Fields | None:
    with closing(_read(["--reverse", *selection], None)) as found:
        return next(found, None)


def _read(arguments: list[str], cursor: str | None) -> Generator[_Fields, None, None]:
    """Entry by entry, since a journal may hold gigabytes of which a few lines are wanted."""
    options = ["--quiet", "--all", "--output=json", f"--output-fields={_FIELDS}"]
    if cursor:
        options.append(f"--cursor={cursor}")
    command = ["journalctl", *options, *arguments]
    variables = {"PATH": process.SYSTEM_PATH, **process.LOCALE}
    with (
        open(os.memfd_create("errors"), "w+b") as errors,  # The disk may be full.
        subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as child,
    ):
        assert child.stdout
        try:
            # A line without its end comes from a journalctl that was killed.
            yield from (json.loads(line) for line in child.stdout if line.endswith(b"\n"))
            if child.wait():
                errors.seek(0)
                complaint = process.tail(errors.read().decode(errors="replace"))
                raise SparkfleetError(f"journalctl ended with status {child.returncode}.{complaint}")
        finally:
            child.kill()


def _time(fields: _Fields, offsets: Clocks) -> float:
    """The monotonic clock is right also if the wall clock was set since, but it ends with its boot."""
    if fields["_BOOT_ID"] == offsets["boot"]:
        return int(fields["__MONOTONIC_TIMESTAMP"]) / 1e6 + offsets["monotonic"]
    return int(fields["__REALTIME_TIMESTAMP"]) / 1e6 + offsets["realtime"]


def _entry(fields: _Fields, offsets: Clocks, secrets: text.Secrets) -> Entry:
    return Entry(
        time=_time(fields, offsets),
        boot=fields["_BOOT_ID"],
        cursor=fields["__CURSOR"],
        unit=_unit(fields),
        pid=int(fields.get("_PID") or 0),
        lines=text.lines_of(_message(fields.get("MESSAGE")), secrets),
    )


def _unit(fields: _Fields) -> Unit:
    if fields.get("_TRANSPORT") == "kernel":
        return "kernel"
    name = fields.get("UNIT" if fields.get("_PID") == "1" else "_SYSTEMD_UNIT")
    return "watchdog" if name == WATCH else "rank"


def _message(value: str | list[Any] | None) -> str:
    """journalctl gives text with control characters as bytes, and a repeated field as a list of values."""
    if not isinstance(value, list):
        return value or ""
    if all(isinstance(item, int) for item in value):
        return bytes(value).decode(errors="replace")
    return "\n".join(map(_message, value))
