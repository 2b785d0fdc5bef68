"""Moves a stack's pins: in memory for a trial, and in its file with the comments kept."""

import codecs
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from sparkfleet.patches.files import keep_endings
from sparkfleet.site.stack import Stack
from sparkfleet_runtime.errors import InputError


def with_pins(stack: Stack, texts: Iterable[str]) -> Stack:
    """Each text is NAME==VERSION, or NAME==COMMIT for a git source. NAME is a source, or is in `requires`."""
    seen = set()
    for text in texts:
        match = re.fullmatch(r"\s*([\w.-]+)\s*==\s*([^\s=]+)\s*", text)
        if not match:
            raise InputError(f"{text!r} is not NAME==VERSION. Write it as in vllm==0.34.0, or NAME==COMMIT.")
        name = canonicalize_name(match[1])
        if name in seen:
            raise InputError(f"{name} is given twice. Give it one version.")
        seen.add(name)
        required = any(_name(line) == name for line in stack.requires)
        is_source = name in map(stack.distribution, stack.sources)
        move = _with_requirement if required and not is_source else Stack.with_source
        stack = move(stack, name, match[2])
    return stack


def with_requirements(stack: Stack, versions: Mapping[str, str | None]) -> Stack:
    """None leaves the version to the resolver."""
    requirements = [Requirement(line) for line in stack.requires]
    for requirement in requirements:
        if (name := canonicalize_name(requirement.name)) in versions:
            requirement.specifier = SpecifierSet(f"=={versions[name]}" if versions[name] else "")
    return stack.model_copy(update={"requires": tuple(map(str, requirements))})


def movable(stack: Stack, texts: Iterable[str]) -> list[str]:
    """The plain pins in `requires` that the call does not name. A range or a build (+cpu) is a decision."""
    named = {canonicalize_name(text.partition("=")[0].strip()) for text in texts}
    plain = (line for line in stack.requires if re.fullmatch(r"==[\w.]+", str(Requirement(line).specifier)))
    return [name for name in map(_name, plain) if name not in named]


def write(stack: Stack, lock: str, expected: Mapping[int, str]) -> None:
    """Give the stack's files these pins, this lock and, by place in the list, these expected verdicts."""
    old = stack.path.read_bytes()
    document: Any = tomlkit.parse(stack.path.read_text(encoding="utf-8-sig"))
    for name, source in stack.sources.items():
        for key in ("version", "commit"):
            if (pin := getattr(source, key)) and document["sources"][name][key] != pin:
                document["sources"][name][key] = pin
    for place, line in enumerate(stack.requires):
        if Requirement(document["requires"][place]) != Requirement(line):
            document["requires"][place] = line
    for place, verdict in expected.items():
        document["patches"][place]["expect"] = verdict
    bom = codecs.BOM_UTF8 * old.startswith(codecs.BOM_UTF8)
    _replace(
        {
            stack.lock_path: lock.encode(),
            stack.path: bom + keep_endings(old, tomlkit.dumps(document).encode()),
        }
    )


def _name(line: str) -> str:
    return canonicalize_name(Requirement(line).name)


def _with_requirement(stack: Stack, name: str, version: str) -> Stack:
    try:
        return with_requirements(stack, {name: str(Version(version))})
    except InvalidVersion:
        raise InputError(f"{name}: {version!r} is not one exact version, such as 5.25.1.") from None


def _replace(contents: dict[Path, bytes]) -> None:
    """All are written before any is renamed, so that a full disk changes neither."""
    staged = {path: path.resolve().with_name(f".{path.name}.new") for path in contents}
    try:
        for path, content in contents.items():
            staged[path].write_bytes(content)
            if path.exists():
                shutil.copymode(path, staged[path])
        for path in contents:
            os.replace(staged[path], path.resolve())
    finally:
        for path in staged.values():
            path.unlink(missing_ok=True)
