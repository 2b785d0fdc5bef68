"""What a report shows of the controller, the settings and the stack."""

import getpass
import os
import platform
import re
import socket
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from pydantic import SecretStr

import sparkfleet
from sparkfleet.release.lab_version import lab_of_this_run
from sparkfleet.remote.bundle import bundle_digest
from sparkfleet.report import launches
from sparkfleet.report.reach import Fleet
from sparkfleet.report.scrubber import Scrubber
from sparkfleet.site import lab_record, lock
from sparkfleet.site.settings import Settings
from sparkfleet.site.stack import Stack
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.masking import MASK

_TOOLS = ("pyinfra", "ansible-core", "huggingface-hub", "pydantic", "uv")
_LIBRARIES = re.compile(r"(vllm|torch|triton|flashinfer|exllamav3|transformers|nvidia|cuda|sparkfleet)", re.I)
# Besides these, text is shown only where the setting has a fixed set of words.
_SHOWN = ("skip_checks", "fabric_subnet", "api_host", "root", "cuda_home", "nccl_library", "served_name")
_NAMED_BY_THEIR_END = ("model", "drafter", "stack", "fusions_stack", "profile")


def learn_controller(fleet: Fleet, scrubber: Scrubber) -> None:
    with suppress(KeyError, OSError):  # The account has no name.
        scrubber.add_user(getpass.getuser())
    scrubber.add_user(os.environ.get("SUDO_USER", ""))
    scrubber.add_host(socket.gethostname(), "controller")
    for folder, stand_in in ((Path.cwd(), "/LAB"), (Path.home(), "/HOME")):
        # A folder such as /srv says nothing, and is the start of many paths.
        if len(folder.parts) > 2:
            scrubber.add_name("folder", str(folder), stand_in)
    for host in fleet.hosts.values():
        scrubber.add_user(str(host.data.get("ssh_user") or ""))


def controller() -> dict[str, str]:
    found = {"sparkfleet": sparkfleet.__version__}
    for name in _TOOLS:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    # The version stays the same between releases.
    found["agent"] = bundle_digest()[:12]
    found["python"] = platform.python_version()
    found["os"] = platform.platform()
    return found


def lab(mistakes: list[str]) -> dict[str, object] | None:
    """Its record, without the source, which names a host. Adds why this install may not deploy it."""
    folder = lab_of_this_run()
    if folder is None or lab_record.is_sparkfleets_own(folder):
        return None
    if refusal := lab_record.version_mistake(folder, with_source=False):
        mistakes.append(refusal)
    found: dict[str, object] = {"has_record": lab_record.has_record(folder)}
    with suppress(SparkfleetError):  # The mistake says what is wrong with it.
        record = lab_record.read_record(folder)
        found |= {"version": record.version, "files_version": record.files_version}
    return found


def settings(given: Settings, scrubber: Scrubber) -> dict[str, object]:
    """Those that differ from their defaults."""
    found: dict[str, object] = {}
    for name, value in given:
        field = Settings.model_fields[name]
        if value == field.default or name in ("rank", "cluster"):
            continue
        if name == "engine_args":
            found[name] = launches.arguments(value, scrubber)
        elif name == "engine_env":
            found[name] = launches.variables(value, scrubber)
        elif name == "api_keys":
            # Their names may be those of people.
            scrubber.hide(*(key.get_secret_value() for key in value.values()))
            found[name] = [MASK] * len(value)
        elif isinstance(value, int | float) or repr(value) in str(field.annotation):
            found[name] = value
        elif name in _SHOWN or re.fullmatch("[0-9a-f]{40}", str(value)):
            found[name] = [*value] if isinstance(value, tuple) else str(value)
        elif name in _NAMED_BY_THEIR_END:
            found[name] = last_part(str(value), scrubber)
        else:
            scrubber.hide(value.get_secret_value() if isinstance(value, SecretStr) else "")
            found[name] = MASK
    return found


def stack(given: Stack, scrubber: Scrubber) -> dict[str, object]:
    sources = {}
    for name, source in given.sources.items():
        sources[name] = source.pin
        launches.variables(source.env, scrubber)
    patches = []
    for patch in given.patches:
        patches.append(f"{patch.name or Path(str(patch.path)).name}: {patch.expect}")
        launches.variables(patch.env, scrubber)
    try:
        pins = [f"{pin.name}-{pin.version}" for pin in lock.read_lock(given).values()]
    except SparkfleetError:
        pins = []  # A deploy would stop at that, in its own words.
    return {
        "name": given.name,
        "extends": [f"{base.name} (bundled)" if base.is_bundled else base.name for base in given.bases],
        "shares_lock": given.shares_lock,
        "machine": given.machine,
        "python": given.python,
        "device": given.device,
        "cuda": given.cuda.model_dump(),
        "sources": sources,
        "patches": patches,
        "locked": libraries(pins, scrubber),
        "args": launches.arguments(given.engine.args, scrubber),
        "env": launches.variables(given.engine.env, scrubber),
    }


def libraries(installed: list[str], scrubber: Scrubber) -> dict[str, str]:
    """The versions of the packages that bear on the engine, from names such as "torch-2.9.1"."""
    found = {}
    for package in installed:
        name, _, version = package.rpartition("-")
        scrubber.addresses.versions.add(version)
        if _LIBRARIES.match(name):
            found[name] = version
    return found


def mistake(message: str) -> str:
    """Without the value, which may be a secret in the wrong place."""
    return re.sub(r"""(found|unknown key\.|not valid TOML:) ['"].*""", rf"\1 {MASK}", message)


def last_part(place: str, scrubber: Scrubber) -> str:
    folder, _, name = place.rstrip("/").rpartition("/")
    if folder.startswith("hf://"):
        scrubber.add_name("owner", folder.removeprefix("hf://"))
        return f"{name}, on the Hub"
    return f".../{name}" if folder else name
