"""Moves a stack's pins in memory."""

import re
from collections.abc import Iterable, Mapping

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from sparkfleet.site.lock import exact_version, package_of
from sparkfleet.site.stack import Stack
from sparkfleet.site.stack_schema import quoted
from sparkfleet_runtime.errors import InputError

LISTS = ("requires", "overrides")


def parse_pins(texts: Iterable[str]) -> dict[str, str]:
    """Each text is NAME==VERSION, or NAME==COMMIT for a git source."""
    pins: dict[str, str] = {}
    for text in texts:
        match = re.fullmatch(r"\s*([\w.-]+)\s*==\s*([^\s=]+)\s*", text)
        if not match:
            raise InputError(
                f"{quoted(text)} is not NAME==VERSION. Write it as in vllm==0.34.0, or NAME==COMMIT."
            )
        name = canonicalize_name(match[1])
        if name in pins:
            raise InputError(f"{name} is given twice. Give it one version.")
        pins[name] = match[2]
    return pins


def with_pins(stack: Stack, pins: Mapping[str, str]) -> Stack:
    """Each name is a source, or is in `requires` or `overrides`. It moves wherever the stack pins it."""
    for name, pin in pins.items():
        if any(canonicalize_name(excluded) == name for excluded in stack.exclude):
            raise InputError(
                f"{stack.path}: {name} is in exclude, so it is not installed. Take it out there."
            )
        listed = [key for key in LISTS if name in map(package_of, getattr(stack, key))]
        if listed and name not in map(stack.distribution, stack.sources):
            stack = _with_versions(stack, listed[0], {name: _version(name, pin)})
        else:
            stack = _with_source(stack, name, pin)
            if not stack.source(name).version:
                continue
            name = stack.distribution(name)
        # Another exact pin would contradict the new one. A range is a decision, and holds.
        for key in LISTS:
            if _is_pinned(stack, key, name):
                stack = _with_versions(stack, key, {name: _version(name, pin)})
    return stack


def with_requirements(stack: Stack, versions: Mapping[str, str | None]) -> Stack:
    """None leaves the version to the resolver."""
    return _with_versions(stack, "requires", versions)


def movable(stack: Stack, named: Iterable[str]) -> list[str]:
    """The plain pins in `requires` that are not named. A range, a build or an override is a decision."""
    held = {*named, *map(package_of, stack.overrides)}
    plain = (line for line in stack.requires if re.fullmatch(r"==[\w.]+", str(Requirement(line).specifier)))
    return [name for name in map(package_of, plain) if name not in held]


def is_same(one: str | None, other: str | None) -> bool:
    """Whether two pins mean the same, as the versions 0.35 and 0.35.0 do."""
    try:
        return Version(str(one)) == Version(str(other))
    except InvalidVersion:  # A commit, a hash or no pin.
        return one == other


def _with_source(stack: Stack, name: str, pin: str) -> Stack:
    try:
        stack.source(name)
    except InputError as error:
        raise InputError(f"{error} To pin another package, add it to requires.") from None
    moved = stack.with_source(name, pin)
    # Another spelling of the same version would rename the release.
    return stack if is_same(moved.source(name).pin, stack.source(name).pin) else moved


def _with_versions(stack: Stack, key: str, versions: Mapping[str, str | None]) -> Stack:
    lines = []
    for requirement in map(Requirement, getattr(stack, key)):
        name = canonicalize_name(requirement.name)
        if name in versions and stack.concerns(requirement):
            version = versions[name]
            requirement.specifier = SpecifierSet(f"=={version}" if version else "")
        lines.append(str(requirement))
    return stack.model_copy(update={key: tuple(lines)})


def _is_pinned(stack: Stack, key: str, name: str) -> bool:
    return any(package_of(line) == name and exact_version(Requirement(line)) for line in getattr(stack, key))


def _version(name: str, text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        raise InputError(f"{name}: {quoted(text)} is not one exact version, such as 5.25.1.") from None
