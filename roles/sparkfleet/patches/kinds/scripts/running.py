"""Runs a script on a scratch copy, confined, and puts into words what it was refused."""

import os
import re
import shlex
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sparkfleet.patches.confinement.job import LOOK, NETWORK, READ, WRITE, Ending, Job, Unavailable
from sparkfleet.patches.confinement.runners import run_confined, run_unconfined
from sparkfleet.patches.kinds.scripts import environment, readable
from sparkfleet.patches.tree.scratch import temporary_folder
from sparkfleet_runtime.errors import SparkfleetError

# Read from sparkfleet's own environment, which no stack can set.
ALLOWED_UNCONFINED = "SPARKFLEET_UNCONFINED_SCRIPTS"

_USE_ROOT = "Make it take its root from sys.argv[1]"


@dataclass(frozen=True)
class Result:
    said: str  # the script's last words
    failure: str  # why its changes do not count, if they do not
    astray: str  # why it may have changed nothing, if it looked for the package elsewhere


def run(
    origin: Path,
    tree: Path,
    root: Path,
    subdir: str,
    switches: Mapping[str, str],
    machine: str,
    time_limit: float,
) -> Result:
    """`root` is the scratch copy of the real `tree`."""
    script = _in_copy(origin, tree, root)
    folder = root / subdir
    installed = readable.installed()
    granted = [*installed, str(script)]
    listable = []
    if script == origin and readable.has_own_folder(script):
        granted += [str(path) for path in readable.neighbours(script) if not path.is_relative_to(tree)]
        listable.append(str(script.parent))
    with temporary_folder() as private:
        home = private / "home"
        home.mkdir()
        output = private / "output"
        output.touch()
        job = Job(
            command=[sys.executable, str(script), str(folder)],
            cwd=str(folder),
            env=environment.complete(switches, root, folder, home, machine, installed),
            time_limit=time_limit,
            output=str(output),
            writable=[str(root), str(home)],
            readable=granted,
            listable=listable,
            # Python lists each of these when it imports.
            optional=sorted({str(script.parent), *map(os.path.realpath, sys.path)} - {str(tree)}),
            watched=_installed_copies(root),
        )
        ending = _start(job, origin, home)
        said = _last_words(output, root)
        refused = _noticed_by_python(home) | ending.refused
    astray = ""
    if LOOK in refused:
        astray = f"the script looked for the package at {refused[LOOK]}, not in its copy. {_USE_ROOT}"
    failure = _exit(ending, time_limit, said)
    if failure and astray:
        failure = f"{failure}; {astray}"
    failure = _refusal(refused, tree) or failure
    return Result(_printable(said), _printable(failure), _printable(astray))


def _start(job: Job, origin: Path, home: Path) -> Ending:
    unsupervised = replace(job, env=job.env | {"SPARKFLEET_PATCH_UNSUPERVISED": str(home)})
    try:
        return run_confined(job if sys.platform == "linux" else unsupervised)
    except Unavailable as lack:
        allowed = list(filter(None, os.environ.get(ALLOWED_UNCONFINED, "").split(os.pathsep)))
        if str(origin) not in [os.path.realpath(os.path.expanduser(path)) for path in allowed]:
            value = shlex.quote(os.pathsep.join([*allowed, str(origin)]))
            raise SparkfleetError(
                f"{origin} was not run, because it cannot be confined: {lack}. Unconfined, it can read, "
                f"change and send whatever you can. If you have read it and trust it, allow it with: "
                f"export {ALLOWED_UNCONFINED}={value}"
            ) from None
    return run_unconfined(unsupervised)


def _in_copy(script: Path, tree: Path, root: Path) -> Path:
    """One that lies in the tree may find its way from __file__, which must then lead to the copy."""
    if script.is_relative_to(tree):
        copy = root / script.relative_to(tree)
        if copy.is_file():
            return copy
    return script


def _installed_copies(root: Path) -> str:
    """A pattern for the tree's packages in any Python but the script's own, which it imports from."""
    names = "|".join(re.escape(path.name) for path in root.iterdir() if path.is_dir())
    own = re.escape(sysconfig.get_path("purelib"))
    return rf"^(?!{own}/)/.*/(site|dist)-packages/({names})(/|$)" if names else ""


def _noticed_by_python(home: Path) -> dict[str, str]:
    """Where no supervisor sees a refusal, the script's Python leaves a note: see sitecustomize.py."""
    note = home / ".refused-write"
    return {WRITE: os.readlink(note)} if os.path.islink(note) else {}


def _refusal(refused: Mapping[str, str], tree: Path) -> str:
    """A script that was refused something may have gone on without it, so its exit status says nothing."""
    for kind in (WRITE, READ):
        if kind in refused and Path(refused[kind]).is_relative_to(tree):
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
            "Put what it downloads beside it, and what it installs in the stack's requires"
        )
    if READ in refused and tree.is_relative_to(refused[READ]):
        return f"the script tried to search {refused[READ]}, which leads to the real tree. {_USE_ROOT}"
    if READ in refused:
        return (
            f"the script tried to read {refused[READ]}, outside its copy of the tree. {_USE_ROOT}. Put it "
            "and its other files in a folder of their own, none hidden, private or named like a secret"
        )
    return ""


def _exit(ending: Ending, time_limit: float, said: str) -> str:
    if ending.status == 0:
        return ""
    if ending.status is None:
        failure = f"the script was stopped at its time limit of {time_limit:g} s"
    else:
        failure = f"the script exited with {ending.status}"
    return f"{failure}: {said}" if said else failure


def _last_words(output: Path, root: Path) -> str:
    """The last three lines, leaving out a traceback's frames."""
    with output.open("rb") as stream:
        stream.seek(max(0, output.stat().st_size - 4096))
        text = stream.read().decode(errors="replace")
    text = text.replace(f"{root}/", "").replace(str(root), ".")
    before, _, frames = text.partition("Traceback (most recent call last):")
    lines = before.splitlines() + [line for line in frames.splitlines() if not line.startswith(" ")]
    return " | ".join([line.strip() for line in lines if line.strip()][-3:])


def _printable(text: str) -> str:
    """A script chooses its output and its paths, and could redraw the terminal with either."""
    uncoloured = re.sub(r"\x1b\[[\d;]*m", "", text)
    return "".join(char if char.isprintable() else " " for char in uncoloured)
