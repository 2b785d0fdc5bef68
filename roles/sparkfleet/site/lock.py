"""A stack's lock: requirements format, every package at one version, with hashes and no URLs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import VERSION_PATTERN, Version

from sparkfleet.site.stack import Stack
from sparkfleet_runtime.errors import InputError

_PIN = re.compile(rf"(?P<name>\w[\w.-]*)(\[[\w,.-]*\])?==(?P<version>{VERSION_PATTERN})", re.VERBOSE | re.I)
_HASH = re.compile(r"--hash=sha256:([0-9a-f]{64})")
_MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class Pin:
    name: str  # canonical
    version: str
    hashes: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[str, Version]:
        return self.name, Version(self.version)

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"


def parse_lock(text: str, origin: Path | str = "lock") -> dict[str, Pin]:
    pins: dict[str, Pin] = {}
    for line in re.sub(r"\\[ \t]*\n", " ", re.sub(r"#.*", "", text.lower())).splitlines():
        if not (words := line.split()):
            continue
        pin, hashes = _PIN.fullmatch(words[0]), [_HASH.fullmatch(word) for word in words[1:]]
        if not pin or not hashes or not all(hashes):
            # Only the leading name is shown: the rest may be a URL with credentials.
            start = re.split(r"[^\w.=+-]", words[0])[0][:60]
            raise InputError(
                f"{origin}: the entry that starts with {start!r} is not NAME==VERSION with its hashes. "
                "Write the lock again with `sparkfleet stack lock`."
            )
        name = canonicalize_name(pin["name"])
        if name in pins:
            raise InputError(f"{origin}: {name} is there twice. Run `sparkfleet stack lock`.")
        pins[name] = Pin(name, str(Version(pin["version"])), tuple(sorted(h[1] for h in hashes if h)))
    return pins


def read_lock(stack: Stack) -> dict[str, Pin]:
    """The pins as they stand, whether or not they suit the stack."""
    path = stack.lock_path
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path}: over 16 MiB, which no lock is. {_remedy(stack)}")
        return parse_lock(path.read_text(encoding="utf-8-sig"), path)
    except FileNotFoundError:
        raise InputError(f"{path}: the stack has no lock. {_remedy(stack)}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None


def load_lock(stack: Stack) -> dict[str, Pin]:
    """The pins, refused if the stack has moved on without them."""
    pins = read_lock(stack)
    if stale := list(_differences(stack, pins)):
        raise InputError(f"{stack.lock_path}: {'; '.join(stale)}. {_remedy(stack)}")
    return pins


def format_lock(pins: Iterable[Pin]) -> str:
    entries = ([str(pin), *(f"--hash=sha256:{digest}" for digest in pin.hashes)] for pin in pins)
    return "".join(" \\\n    ".join(entry) + "\n" for entry in sorted(entries))


def _differences(stack: Stack, pins: dict[str, Pin]) -> Iterator[str]:
    overridden = {canonicalize_name(Requirement(text).name) for text in stack.overrides}
    excluded = {canonicalize_name(name) for name in stack.exclude}
    wanted = [f"{stack.distribution(key)}=={s.version}" for key, s in stack.sources.items() if s.version]
    for requirement in map(Requirement, [*wanted, *stack.requires]):
        name = canonicalize_name(requirement.name)
        if requirement.marker or name in overridden | excluded:
            continue
        if name not in pins:
            yield f"the stack wants {requirement}, which the lock lacks"
        elif not requirement.specifier.contains(pins[name].version, prereleases=True):
            yield f"the stack wants {requirement}, the lock has {pins[name].version}"
    unwanted = excluded | {stack.distribution(key) for key, s in stack.sources.items() if not s.version}
    for extra in sorted(unwanted & pins.keys()):
        yield f"the lock has {pins[extra]}, which the stack does not take from the index"


def _remedy(stack: Stack) -> str:
    return f"Run `sparkfleet stack lock {stack.path}`."
