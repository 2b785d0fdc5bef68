"""Runs huggingface_hub as a program, since the agent has only the standard library.

The controller supplies the program and its wheels. They stay in memory, and Python imports from them as they
are. The token travels on standard input. The program is in the agent's process group, and ends with it.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.files import sha256
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import progress, tail

_PROGRAM = "program.py"
_XET_WHEEL = "hf_xet-"
_ADVICE = {
    "gated": "Accept its terms on the Hub, and set sparkfleet_hub_token to a token of that account.",
    "denied": "Check the name. For a private model, set sparkfleet_hub_token to a token that may read it.",
    "missing": "Check sparkfleet_model and sparkfleet_model_revision, or the drafter's two settings.",
    "unusable": "Check sparkfleet_hub_endpoint.",
}
# After these, another try may get further.
_PASSING = {"busy": "Try again later", "network": "Check the node's network", "disk": "Check the node's disk"}
# The node's own variables come before these.
_DEFAULTS = {
    "HF_HUB_DOWNLOAD_TIMEOUT": "30",
    "HF_HUB_ETAG_TIMEOUT": "30",
    # Eight of these programs may run beside a model that is serving, and Xet would take gigabytes for each.
    "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_SIZE": "256mb",
    "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_PERFILE_SIZE": "128mb",
    "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_LIMIT": "384mb",
}
_FIXED = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_XET_TELEMETRY_ENABLED": "0",
    # Owners set this for vLLM, but an hf:// model asks for a download.
    "HF_HUB_OFFLINE": "0",
}

# The descriptors of the program and of its wheels, by file name.
_in_memory: dict[str, int] = {}


class Repository(TypedDict):
    endpoint: str
    name: str
    revision: str
    token: str | None


class Interrupted(SparkfleetError):
    """Another try may get further."""


def is_loaded(layout: Layout) -> bool:
    return _PROGRAM in _in_memory


def wheels_in(layout: Layout, folder: str, packages: list[str]) -> dict[str, str]:
    """The sha256 of each wheel of these packages."""
    found = {}
    for path in Path(folder).glob("*.whl"):
        if path.name.partition("-")[0].lower().replace("_", "-") in packages:
            with suppress(OSError):  # The controller then sends its own.
                found[str(path)] = sha256(path)
    return found


def load(layout: Layout, program: bytes, sent: dict[str, bytes], local: list[str]) -> None:
    """`local` are the paths of the wheels that were not `sent`."""
    files = {**sent, **{Path(path).name: Path(path).read_bytes() for path in local}, _PROGRAM: program}
    for name, content in files.items():
        descriptor = os.memfd_create(name)
        with open(descriptor, "wb", closefd=False) as file:
            file.write(content)
        _in_memory[name] = descriptor


class Client:
    """One run of the program. It starts at the first request, so one that has none costs nothing."""

    def __init__(self, repository: Repository, scratch: Path | None, cleanup: ExitStack) -> None:
        self._repository = repository
        self._scratch = scratch
        self._cleanup = cleanup
        self._process: subprocess.Popen[str] | None = None
        # A mirror's URL may hold a token in its path.
        self._secrets = [repository["token"] or "", *masking.in_urls(repository["endpoint"])]

    def ask(self, method: str, *arguments: object) -> Any:
        """Calls a method of the program's `Repository`."""
        requests: list[object] = [[method, *arguments]]
        if self._process is None:
            self._process = self._start()
            requests.insert(0, self._repository)
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        with suppress(BrokenPipeError):
            stdin.writelines(json.dumps(request) + "\n" for request in requests)
            stdin.flush()
        other_lines = []
        for line in stdout:
            try:
                message = dict(json.loads(line))
            except (ValueError, TypeError):
                other_lines.append(line)
                continue
            if "result" in message:
                return message["result"]
            if "error" in message:
                raise self._failure(message["kind"], message["error"])
            if "warning" in message:
                progress(self._one_line(message["warning"]))
        said = tail(masking.masked("".join(other_lines), self._secrets))
        raise SparkfleetError(f"huggingface_hub ended with status {self._process.wait()}.{said}")

    def _start(self) -> "subprocess.Popen[str]":
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        variables = {**_DEFAULTS, **inherited, **_FIXED}
        paths = {name: f"/proc/self/fd/{descriptor}" for name, descriptor in _in_memory.items()}
        program = paths.pop(_PROGRAM)
        xet = paths.pop(next(name for name in paths if name.startswith(_XET_WHEEL)))
        search_path = list(paths.values())
        if self._scratch:
            # A compiled library cannot be imported from a zip. Xet also writes logs, which hold signed URLs.
            private = self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._scratch))
            with zipfile.ZipFile(xet) as wheel:
                wheel.extractall(private)
            search_path.append(private)
            variables |= {"HF_HOME": private, "HF_XET_CACHE": f"{private}/xet"}
        else:
            variables["HF_HUB_DISABLE_XET"] = "1"
        process = subprocess.Popen(
            [sys.executable, "-S", "-B", "-P", "-Xutf8", program],
            cwd="/",
            env=variables | {"PYTHONPATH": os.pathsep.join(search_path)},
            pass_fds=list(_in_memory.values()),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        self._cleanup.callback(_end, process)
        return process

    def _failure(self, kind: str, text: str) -> SparkfleetError:
        said = self._one_line(text).rstrip(".")
        if kind in _PASSING:
            endpoint = masking.masked_url(self._repository["endpoint"])
            return Interrupted(f"cannot download from {endpoint} ({said}). {_PASSING[kind]}")
        return SparkfleetError(f"huggingface_hub says: {said}. {_ADVICE[kind]}")

    def _one_line(self, text: str) -> str:
        return " ".join(masking.masked(text, self._secrets).split())[:1000]


@contextmanager
def client(repository: Repository, scratch: Path | None = None) -> Iterator[Client]:
    """With a `scratch` folder it uses Xet. Without one it writes only the files that it is asked for."""
    with ExitStack() as cleanup:
        yield Client(repository, scratch, cleanup)


def _end(process: "subprocess.Popen[str]") -> None:
    process.kill()
    process.communicate()
