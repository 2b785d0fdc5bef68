"""An operator's Python script. It runs on a scratch copy, and what it changed there is its change set."""

import hashlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile

from sparkfleet.patches.files import unix_lines
from sparkfleet.patches.verdicts import Conflict, Proposal, Target, Verdict
from sparkfleet_runtime.errors import InputError

TIME_LIMIT = 120.0
# All that a stack's script inherits. Switches go in the stack, so that everyone builds the same release.
INHERITED = ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH")


@dataclass(frozen=True)
class Script:
    name: str
    origin: str
    text: bytes
    subdir: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    time_limit: float = TIME_LIMIT

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.subdir.encode() + b"\0" + unix_lines(self.text)).hexdigest()

    def plan(self, target: Target) -> Proposal:
        tree = target.tree
        if self.subdir and not tree.has_folder(self.subdir):
            raise InputError(f"{tree.location} has no folder {self.subdir}, which {self.name} is to run in.")
        root = target.scratch.checkout()
        if next(root.rglob("*.py"), None) is None:
            raise InputError(
                f"{tree.location} holds no Python package. Give the folder that holds the package."
            )
        try:
            said = self._run(root, target)
            files = target.scratch.changes()
        except Conflict:
            target.scratch.discard()
            raise
        said = f": {said}" if said else ""
        if not files:
            # Scripts skip for many reasons and exit with 0 for all of them, so this cannot count as applied.
            return Proposal(Verdict.NOT_APPLICABLE, f"the script changed nothing{said}")
        return Proposal(Verdict.APPLIES, f"the script ran{said}", files)

    def _run(self, root: Path, target: Target) -> str:
        """The script's last words."""
        script, folder = Path(self.origin), root / self.subdir
        # One that lies in the tree may find its way from __file__, which must then lead to the copy.
        if script.is_relative_to(target.tree.location):
            copy = root / script.relative_to(target.tree.location)
            script = copy if copy.is_file() else script
        with TemporaryFile() as output:
            process = subprocess.Popen(
                [sys.executable, str(script), str(folder)],
                cwd=folder,
                env=self._environment(root, folder, target.machine),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            failure = self._wait(process)
            output.seek(max(0, output.seek(0, os.SEEK_END) - 4096))
            said = _last_words(
                output.read().decode(errors="replace").replace(f"{root}/", "").replace(str(root), ".")
            )
        if failure:
            raise Conflict(f"{failure}: {said}" if said else failure)
        return said

    def _environment(self, root: Path, folder: Path, machine: str) -> dict[str, str]:
        paths = [str(Path(__file__).with_name("pretend")), self.env.get("PYTHONPATH", "")]
        return {
            **self.env,
            "PWD": str(folder),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONUTF8": "1",
            "PYTHONHASHSEED": "0",
            "SPARKFLEET_PATCH_MACHINE": machine,
            "SPARKFLEET_PATCH_ROOT": str(root),
        }

    def _wait(self, process: "subprocess.Popen[bytes]") -> str:
        """How it failed, if it did. Whatever it started ends with it."""
        try:
            status = process.wait(self.time_limit)
        except subprocess.TimeoutExpired:
            return f"the script was stopped at its time limit of {self.time_limit:g} s"
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return f"the script exited with {status}" if status else ""


def _last_words(output: str) -> str:
    """The last three lines, leaving out a traceback's frames."""
    before, traceback, frames = output.partition("Traceback (most recent call last):")
    lines = before.splitlines() + [line for line in frames.splitlines() if traceback and line[:1] != " "]
    return " | ".join([line.strip() for line in lines if line.strip()][-3:])
