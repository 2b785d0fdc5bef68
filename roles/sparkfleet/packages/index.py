"""Wheels for the nodes' platform: fetched with pip, so that its configuration holds, and cached by hash."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version
from uv import find_uv_bin

from sparkfleet import console
from sparkfleet.packages.cache import cache_dir
from sparkfleet.packages.hashes import file_hash
from sparkfleet.site.lock import Pin, format_lock
from sparkfleet.site.stack import Stack
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.files import sha256
from sparkfleet_runtime.node.gauge import duration

# The installer on the nodes: its wheels for aarch64 and x86_64.
UV = Pin(
    "uv",
    "0.13.15",
    (
        "7f8d136d62775710dbcf4b00b784ffbee59151d6f6a68e5dc832505290fb4086",
        "58264a947daa2a6da71cd7d63542c0cb3369e70aec905fa13d936d7c67c93b28",
    ),
)


@dataclass(frozen=True)
class Origin:
    """Where the inventory says that wheels come from. Unset, pip's own configuration decides."""

    wheelhouse: str | None = None
    index_url: str | None = None
    supplies: str | None = None  # a gathered folder, which takes the place of both

    def __repr__(self) -> str:
        return "Origin(...)"  # either may hold credentials


@dataclass(frozen=True)
class Platform:
    machine: str
    python: str
    glibc: str

    @classmethod
    def of(cls, stack: Stack) -> "Platform":
        # Sparks run Ubuntu 24.04; CPU hosts may be as old as 22.04.
        return cls(stack.machine, stack.python, stack.glibc or ("2.39" if stack.device == "cuda" else "2.35"))

    def __str__(self) -> str:
        return f"{self.machine} and Python {self.python}"

    @property
    def tags(self) -> list[str]:
        newer = [f"manylinux_2_{minor}" for minor in range(int(self.glibc[2:]), 4, -1)]
        return [f"{name}_{self.machine}" for name in (*newer, "manylinux2014", "linux")]

    def offered(self, files: Iterable[Path]) -> dict[tuple[str, Version], Path]:
        """By name and version, the wheel among `files` that an installer on this platform would take."""
        ranks, found = _ranks(self), []
        for file in files:
            try:
                name, version, _, file_tags = parse_wheel_filename(file.name)
            except InvalidWheelFilename:
                continue
            found += [(ranks[tag], (str(name), version), file) for tag in file_tags if tag in ranks]
        return {pin: file for _, pin, file in sorted(found, reverse=True)}

    def best(self, pin: Pin, files: Iterable[Path]) -> Path | None:
        return self.offered(files).get(pin.key)


@cache
def _ranks(platform: Platform) -> dict[tags.Tag, int]:
    python = tuple(map(int, platform.python.split(".")))
    abi = "cp" + platform.python.replace(".", "")
    names = [*platform.tags, f"manylinux2010_{platform.machine}", f"manylinux1_{platform.machine}"]
    ordered = [*tags.cpython_tags(python, [abi], names), *tags.compatible_tags(python, abi, names)]
    return {tag: rank for rank, tag in enumerate(ordered)}


def cache_folder(pin: Pin) -> Path:
    return cache_dir("wheels") / f"{pin.name}-{pin.version}"


def cached_wheel(pin: Pin, platform: Platform) -> Path | None:
    """A wheel lies in a folder named by its hash. One that no longer has that hash counts as absent."""
    files = [
        file for file in cache_folder(pin).glob("*/*.whl") if not pin.hashes or file.parent.name in pin.hashes
    ]
    while found := platform.best(pin, files):
        if found.is_file() and file_hash(found) == found.parent.name:
            return found
        files.remove(found)
    return None


def wheel(pin: Pin, platform: Platform, origin: Origin | None = None) -> Path:
    if not (found := cached_wheel(pin, platform)):
        start = time.monotonic()
        # pip keeps the file out of sight until it is whole.
        with console.gauge(
            f"Downloading {pin.name} {pin.version}", lambda: duration(time.monotonic() - start)
        ):
            download([pin], platform, origin)
        found = cached_wheel(pin, platform)
    if not found:
        raise SparkfleetError(f"{pin} changed in {cache_folder(pin)} as soon as it arrived. Check that disk.")
    return found


def download(pins: Sequence[Pin], platform: Platform, origin: Origin | None = None) -> None:
    """Bring the wheels into the cache. Either all the pins have hashes, or none."""
    with tempfile.TemporaryDirectory(dir=cache_dir("wheels"), prefix=".partial-") as scratch:
        arrived = download_to(Path(scratch), pins, platform, origin or Origin())
        for pin, (file, digest) in zip(pins, arrived, strict=True):
            _keep(pin, file, digest)


def download_to(
    folder: Path, pins: Sequence[Pin], platform: Platform, origin: Origin
) -> list[tuple[Path, str]]:
    """Into an empty folder. Returns each pin's wheel and its hash."""
    (folder / "wanted.txt").write_text(format_lock(pins))
    failure = _pip_download(folder, platform, _environment(origin))
    if failure and (index := _torch_cpu_index(pins)):
        failure = _pip_download(folder, platform, {"PIP_INDEX_URL": index}) and failure
    if failure:
        wanted = pins[0] if len(pins) == 1 else "the locked wheels"
        remedies = ["Check the version, and that pip on this machine reaches an index."]
        remedies += build_hints(pins)
        raise SparkfleetError(
            f"Cannot download {wanted} for {platform}. {' '.join(remedies)} pip said:\n{failure}"
        )
    files = list(folder.glob("*.whl"))
    arrived = []
    for pin in pins:
        if not (file := platform.best(pin, files)):
            raise SparkfleetError(
                f"The index offers only another build of {pin} for {platform}. Pin that one."
            )
        arrived.append((file, _locked_hash(pin, file)))
    return arrived


def build_hints(pins: Iterable[Pin]) -> list[str]:
    """For the pins that name a build, as 0.35.0+cu130 does: PyPI takes no such version."""
    return [
        f"{pin} names a build that PyPI does not carry. To use it, give [sources.{pin.name}] "
        'archive = "URL of the wheel" and its sha256, in place of version.'
        for pin in pins
        if Version(pin.version).local
    ]


def adopt(pin: Pin, file: Path) -> None:
    """Bring a wheel that is already on this machine into the cache. A copy, since the file is another's."""
    with tempfile.TemporaryDirectory(dir=cache_dir("wheels"), prefix=".partial-") as scratch:
        copy = shutil.copyfile(file, Path(scratch, file.name))
        _keep(pin, copy, _locked_hash(pin, copy))


def pip_settings() -> dict[str, str]:
    """As pip reports them, by names such as `global.index-url` and `:env:.find-links`."""
    listed = _run_pip(["config", "list"], os.environ)
    settings = {}
    for line in listed.stdout.splitlines():
        if found := re.fullmatch(r"""(\S+?)=(['"].*['"])""", line):
            settings[found[1]] = ast.literal_eval(found[2])
    return settings


def without_credentials(said: str, environment: Mapping[str, str]) -> str:
    """What pip or uv said. They repeat an index's path, which may hold a token, and also without its host."""
    places = [value for name, value in environment.items() if name.startswith(("PIP_", "UV_"))]
    places += pip_settings().values()
    urls = [url for place in places for url in re.findall(r"https?://\S+", place)]
    return masking.masked(said, masking.in_urls(" ".join(urls)))


def _torch_cpu_index(pins: Sequence[Pin]) -> str | None:
    """Where uv finds these, if they are CPU builds of PyTorch's."""
    if not all(pin.version.endswith("+cpu") for pin in pins):
        return None
    argv = [find_uv_bin(), "pip", "compile", "-", "--no-deps", "--universal", f"--python={sys.executable}"]
    argv += ["--torch-backend=cpu", "--no-annotate", "--emit-index-annotation", "--color=never"]
    done = subprocess.run(argv, input=str(pins[0]), capture_output=True, text=True)
    found = re.search(r"# from (\S+)", done.stdout)
    return found[1] if found else None


def _locked_hash(pin: Pin, file: Path) -> str:
    digest = sha256(file)
    if pin.hashes and digest not in pin.hashes:
        raise SparkfleetError(f"{file.name} has sha256 {digest}, which is not locked. Check the index.")
    return digest


def _keep(pin: Pin, file: Path, digest: str) -> None:
    folder = cache_folder(pin) / digest
    folder.mkdir(parents=True, exist_ok=True)
    file.replace(folder / file.name)


def _environment(origin: Origin) -> dict[str, str]:
    """Variables rather than arguments, which other users can read."""
    # A wheelhouse may be a folder that only the nodes have.
    if origin.wheelhouse and ("://" in origin.wheelhouse or Path(origin.wheelhouse).is_dir()):
        links = (
            origin.wheelhouse if "://" in origin.wheelhouse else Path(origin.wheelhouse).absolute().as_uri()
        )
        return {"PIP_FIND_LINKS": links} | (
            {"PIP_INDEX_URL": origin.index_url} if origin.index_url else {"PIP_NO_INDEX": "1"}
        )
    return {"PIP_INDEX_URL": origin.index_url} if origin.index_url else {}


def _pip_download(folder: Path, platform: Platform, environment: Mapping[str, str]) -> str:
    """What pip said if it failed, else nothing."""
    argv = ["download", "--no-input", "--disable-pip-version-check"]
    argv += ["--no-deps", "--only-binary=:all:", "--implementation=cp", f"--python-version={platform.python}"]
    argv += [f"--platform={tag}" for tag in platform.tags]
    argv += ["--no-cache-dir", f"--dest={folder}", f"--requirement={folder / 'wanted.txt'}"]
    environment = {**os.environ, **environment}
    done = _run_pip(argv, environment)
    if not done.returncode:
        return ""
    said = [line for line in done.stderr.splitlines() if line.strip() and not line.startswith("WARNING")]
    said += [line.strip() for line in done.stdout.splitlines() if "(constraint)" in line]
    # Masked before it is cut: half a secret would not be recognised.
    lines = without_credentials("\n".join(said[-8:]), environment).splitlines()
    return "\n".join(line[:300] for line in lines) or "nothing"


def _run_pip(arguments: list[str], environment: Mapping[str, str]) -> "subprocess.CompletedProcess[str]":
    argv = [sys.executable, "-m", "pip", *arguments]
    return subprocess.run(argv, env=environment, capture_output=True, text=True, errors="replace")
