"""The ends of the logs: of every unit of ours, of builds and checks, and of the kernel."""

import os
import re
from contextlib import suppress
from pathlib import Path

from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run
from sparkfleet_runtime.node.report import private
from sparkfleet_runtime.node.serving import keys, units

_PREFIX = "sparkfleet-"
_MOST_UNITS = _MOST_FILES = 12
_JOURNAL_LINES = 3000
_MOST_BYTES = 1 << 19
_LONGEST_LINE = 4000
_SECONDS = 20
_PROPERTIES = ("ActiveState", "SubState", "Result", "NRestarts", "ExecMainStatus", "UnitFileState")
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def unit_states(layout: Layout) -> dict[str, dict[str, str]]:
    return {unit: units.show(unit, *_PROPERTIES) for unit in _our_units()}


def ends(layout: Layout) -> dict[str, list[str]]:
    """Far more than a report holds, so that the controller can pick out the first errors."""
    texts = {unit: _journal(f"--unit={unit}") for unit in _our_units()}
    for path in _newest_files(units.layout_in_use(layout)):
        texts[f"logs/{path.name}"] = _end_of(path)
    texts["kernel"] = _journal("--dmesg", "--boot=0")
    texts["kernel, previous boot"] = _journal("--dmesg", "--boot=-1")
    # Its last lines tell a shutdown from a reset, after which there are none.
    texts["systemd, previous boot"] = _journal("--boot=-1", "--lines=10", "_PID=1")

    passwords = private.network_passwords()
    withdrawn = keys.withdrawn(units.layout_in_use(layout))
    ends = {}
    for name, text in texts.items():
        bare = keys.without_withdrawn(_ESCAPES.sub("", text), withdrawn)
        ends[name] = _lines(masking.without(bare, passwords))
    return ends


def _our_units() -> list[str]:
    """A transient unit that has ended is known only to the journal."""
    listings = (
        ["systemctl", "list-units", "--all", "--plain", "--no-legend", f"{_PREFIX}*"],
        ["systemctl", "list-unit-files", "--no-legend", f"{_PREFIX}*"],
        ["journalctl", "--quiet", "--field=_SYSTEMD_UNIT"],
    )
    found: dict[str, None] = {}
    for argv in listings:
        listing = run(argv, timeout=_SECONDS, check=False).stdout
        found.update(dict.fromkeys(re.findall(rf"^{_PREFIX}[\w@.-]+\.service", listing, re.MULTILINE)))
    return sorted(list(found)[:_MOST_UNITS])


def _journal(*selection: str) -> str:
    options = ["--quiet", "--all", "--no-hostname", "--output=short-iso", f"--lines={_JOURNAL_LINES}"]
    text = run(["journalctl", *options, *selection], timeout=_SECONDS, check=False).stdout
    return _whole_lines(text[-_MOST_BYTES:], is_cut=len(text) > _MOST_BYTES)


def _newest_files(layout: Layout) -> list[Path]:
    times = {}
    for path in layout.logs.glob("*"):
        with suppress(OSError):  # A deploy has removed it meanwhile.
            if path.is_file():
                times[path] = path.stat().st_mtime
    return sorted(times, key=lambda path: times[path])[-_MOST_FILES:]


def _end_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _MOST_BYTES))
            return _whole_lines(file.read(_MOST_BYTES).decode(errors="replace"), is_cut=start > 0)
    except OSError as error:
        return f"It cannot be read: {error.strerror}"


def _whole_lines(text: str, is_cut: bool) -> str:
    """A piece of a secret would not be recognised, so no cut goes through a word."""
    return text.partition("\n")[2] if is_cut else text


def _lines(text: str) -> list[str]:
    lines = []
    for line in text.split("\n"):
        if len(line) > _LONGEST_LINE:
            line = line[:_LONGEST_LINE].rpartition(" ")[0] + " ..."
        if line.strip():
            lines.append(line.rstrip())
    return lines
