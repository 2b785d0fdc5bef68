"""What the controller asks for, and the folder and log of the build that answers."""

import os
import re
import signal
import subprocess
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NotRequired, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import gauge, masking
from sparkfleet_runtime.node.builds import folders
from sparkfleet_runtime.node.builds.stages import Stage
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import SYSTEM_PATH, progress, tail

_CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")
COUNTER = re.compile(r"\[\s*(\d+/\d+|\d+%)\]")  # ninja's and make's
HEADING = re.compile(r"== [\d-]{10} [\d:]{8} (.*)")  # of a step in the log
_SOURCES = ("UV_DEFAULT_INDEX", "UV_FIND_LINKS", "UV_PYTHON_INSTALL_MIRROR")
_TAIL_LINES = 25


class StepKilled(SparkfleetError):
    """The step's program did not fail by itself."""


class SuppliedPython(TypedDict):
    version: str
    machine: str
    sha256: str  # of its archive, and so its key in the store


class Supplied(TypedDict):
    """What the controller has put in the store, for a build that asks no index."""

    wheels: list[str]  # their keys
    python: SuppliedPython | None


class Order(TypedDict):
    folder: str  # relative to the root
    anew: bool  # whether to build beside that folder, which may be serving, and take its place at the end
    python: str
    uv: str  # its version
    no_index: bool
    env: dict[str, str]  # where uv finds packages, and what CUDA builds need
    supplied: NotRequired[Supplied]


class Edit(TypedDict):
    """One file of a change set. A hash of None means that there is no such file."""

    path: str
    before: str | None
    after: str | None
    content: str  # base64
    mode: int | None


class Tree(TypedDict):
    """A source tree that lies in the store as a tar."""

    name: str
    key: str
    subdirectory: str  # where its project is; the changes are relative to that
    changes: list[Edit]


class Job:
    def __init__(self, layout: Layout, order: Order) -> None:
        os.umask(0o022)  # the service user must be able to read the result
        self.layout, self.order = layout, order
        self.shared = layout.root / "builds"
        self.destination = layout.root / order["folder"]
        self.folder = folders.beside(self.destination) if order["anew"] else self.destination
        self.python = self.folder / "venv/bin/python"
        self.site = self.folder / f"venv/lib/python{order['python']}/site-packages"
        self.uv_program = self.shared / f"uv-{order['uv']}"
        self.log = folders.log(layout, self.folder)
        self.log.parent.mkdir(parents=True, exist_ok=True)

    def say(self, text: str) -> None:
        progress(text)
        self.note(text)

    def note(self, text: str) -> None:
        """Only in the log, for a step that is quick or has a gauge."""
        with self.log.open("a", encoding="utf-8") as log:
            log.write(f"== {time.strftime('%F %T')} {text}\n")

    def uv(self, doing: str, *args: str | Path) -> None:
        self.run(doing, [self.uv_program, *args])

    def run(
        self,
        doing: str,
        argv: Sequence[str | Path],
        env: Mapping[str, str] | None = None,
        heavy: bool = False,
        user: str | None = None,
    ) -> None:
        """Run one step into the log. A `heavy` one gives way to a model that is serving."""
        self.say(doing)
        last: deque[str] = deque(maxlen=_TAIL_LINES)
        variables = self.environment(env)
        secrets = masking.in_variables(variables)
        if user:
            # Where packages come from is none of a compiler's business, and may hold a login.
            variables = {name: value for name, value in variables.items() if name not in _SOURCES}
        with (
            self.log.open("a", encoding="utf-8", buffering=1) as log,
            subprocess.Popen(
                argv,
                cwd="/",
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                user=user,
                group=user,
                extra_groups=[] if user else None,
            ) as child,
        ):
            if heavy:
                _give_way(child.pid)
            stage = Stage(child.pid)
            with gauge.showing(doing, stage.text):
                for printed in child.stdout or ():
                    line = masking.masked(printed, secrets)
                    log.write(line)
                    last.append(line)
                    stage.read(line)
                    if counter := COUNTER.search(line[:40]):
                        stage.count(counter[1])
        end = f"The end of {self.log}:{tail(''.join(last), _TAIL_LINES)}"
        if child.returncode in (-signal.SIGKILL, -signal.SIGTERM):
            raise StepKilled(f"{doing} was killed, perhaps for lack of memory. {end}")
        if child.returncode:
            raise SparkfleetError(f"{doing} failed. {end}")

    def environment(self, extra: Mapping[str, str] | None = None) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "VIRTUAL_ENV"))}
        cuda = [f"{home}/bin"] if (home := self.order["env"].get("CUDA_HOME")) else []
        return {
            **inherited,
            "PATH": ":".join([str(self.python.parent), *cuda, os.environ.get("PATH") or SYSTEM_PATH]),
            "NO_COLOR": "1",
            "PYTHONUNBUFFERED": "1",
            "UV_CACHE_DIR": str(self.layout.package_cache),
            "UV_HTTP_TIMEOUT": "300",
            # A package that two releases share takes its space once, and keeps its bytecode.
            "UV_LINK_MODE": "hardlink",
            "UV_PYTHON_INSTALL_DIR": str(self.shared / "python"),
            # They may hold a proxy's. But uv will not start on an empty store, even to read a folder.
            "UV_SYSTEM_CERTS": "1" if _CERTIFICATES.exists() else "0",
            **self.order["env"],
            **(extra or {}),
        }


def _give_way(pid: int) -> None:
    """The compilers that it starts inherit both: the kernel then kills one of them, never the model."""
    with suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
        os.setpriority(os.PRIO_PROCESS, pid, max(os.getpriority(os.PRIO_PROCESS, pid), 10))
