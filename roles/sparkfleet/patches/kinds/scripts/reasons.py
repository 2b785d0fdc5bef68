"""Puts into words why a run does not count: what it was refused, where it went astray, and how it failed."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from sparkfleet.patches.confinement.job import LOOK, NETWORK, READ, WRITE
from sparkfleet.patches.kinds.scripts.pretend.sparkfleet_pretend.view import DOWNLOADS, INSTALLS, LACKS, WROTE
from sparkfleet.patches.kinds.scripts.running import Call, Run

_USE_ROOT = "Make it take its root from sys.argv[1] or $1"
_INSTEAD_OF_DOWNLOADING = (
    "Add a pull request with `sparkfleet patch add URL`, put another download in a file beside the script, "
    "and what it installs in the stack's requires"
)
_WARNING = re.compile(r"(?im)^.*\b(warn(ing)?|error|fail(ed)?|not found|missing)\b.*$")


def refusal(call: Call, run: Run) -> str:
    """A script that was refused something may have gone on without it, so its exit status says nothing."""
    if installs := run.noted(INSTALLS):
        command, _ = installs[0]
        return (
            f"the script runs `{command}`, and scripts install no packages and have no network. Take that "
            "out, and name Python packages in the stack's requires or exclude, and apt's in its packages"
        )
    if downloads := run.noted(DOWNLOADS):
        command, _ = downloads[0]
        return (
            f"the script needs the network for `{command}`, and scripts have none. {_INSTEAD_OF_DOWNLOADING}"
        )
    return _refused_access(call, run)


def _refused_access(call: Call, run: Run) -> str:
    refused = dict(run.ending.refused)
    for path, _ in run.noted(WROTE):
        refused.setdefault(WRITE, path)
    refused = {kind: path.removeprefix(run.view.top) or "/" for kind, path in refused.items()}
    for kind in (WRITE, READ):
        if kind in refused and Path(refused[kind]).is_relative_to(call.tree):
            verb = "write" if kind == WRITE else "open, and perhaps write,"
            return f"the script tried to {verb} {refused[kind]} in the real tree, not its copy. {_USE_ROOT}"
    if WRITE in refused:
        return (
            f"the script tried to write {refused[WRITE]}, outside its copy of the tree. "
            f"{_USE_ROOT}, and keep other files in $TMPDIR"
        )
    if NETWORK in refused:
        return (
            f"the script tried to reach {refused[NETWORK]}, and scripts have no network. "
            f"{_INSTEAD_OF_DOWNLOADING}"
        )
    if READ in refused and call.tree.is_relative_to(refused[READ]):
        return f"the script tried to search {refused[READ]}, which leads to the real tree. {_USE_ROOT}"
    if READ in refused:
        return (
            f"the script tried to read {refused[READ]}, outside its copy of the tree. {_USE_ROOT}. Put it "
            "and its other files in a folder of their own, none hidden, private or named like a secret"
        )
    return ""


def astray(run: Run, changed: Collection[str]) -> str:
    """Why it may have left out work: it missed something, and did not go on to change that in its copy."""
    if LOOK in run.ending.refused:
        path = run.ending.refused[LOOK].removeprefix(run.view.top)
        sought = path.removesuffix("/__init__.py").rstrip("/")
        for file in map(Path, changed):
            if any(sought.endswith(f"/{part}") for part in [file, *file.parents[:-1]]):
                return ""
        return f"the script looked for the package at {path}, not in its copy. {_USE_ROOT}"
    lacks = run.noted(LACKS)
    if lacks and (not changed or run.ending.status):
        name, cause = lacks[0]
        return f"the script uses {name}, which cannot be imported on this machine ({cause}). Take that out"
    return ""


def bad_exit(call: Call, run: Run) -> str:
    if run.ending.status == 0:
        return ""
    if run.ending.status is None:
        failure = f"the script was stopped at its time limit of {call.time_limit:g} s"
    else:
        failure = f"the script exited with {run.ending.status}"
    said = last_words(run)
    return f"{failure}: {said}" if said else failure


def last_words(run: Run) -> str:
    """The last three lines, leaving out a traceback's frames. Before them comes a warning, if it gave one."""
    before, _, frames = run.output[-4096:].partition("Traceback (most recent call last):")
    lines = before.splitlines() + [line for line in frames.splitlines() if not line.startswith(" ")]
    last = [line.strip() for line in lines if line.strip()][-3:]
    warning = _WARNING.search(run.output[:65536])
    if warning and run.ending.status == 0 and warning[0].strip() not in last:
        last.insert(0, warning[0].strip()[:300])
    return " | ".join(last)


def printable(text: str, run: Run) -> str:
    """A script chooses its output and its paths, and could redraw the terminal with either."""
    view = run.view
    text = text.replace(f"{view.root}/", "").replace(view.root, ".")
    text = text.replace(f"{view.top}/mods/", "").replace(view.top, "")
    text = text.replace(f"{os.path.dirname(view.top)}/home", "$HOME")
    uncoloured = re.sub(r"\x1b\[[\d;]*m", "", text)
    return "".join(char if char.isprintable() else " " for char in uncoloured)
