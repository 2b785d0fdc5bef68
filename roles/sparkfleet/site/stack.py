"""A stack: pinned sources, a hashed lock beside it, and the patches with the verdict expected of each."""

import os
import tomllib
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sparkfleet.site.files import read_text
from sparkfleet.site.project import is_path, lab_stacks, stack_path
from sparkfleet.site.stack_schema import Cuda, Engine, PatchEntry, Source, StackFile, Table, quoted
from sparkfleet_runtime.errors import InputError

__all__ = ["Cuda", "Engine", "PatchEntry", "Source", "Stack", "find_stack", "load_stack", "locate_stack"]

FORMAT = 1
_TABLES: dict[object, type[Table]] = {
    "sources": Source,
    "patches": PatchEntry,
    "engine": Engine,
    "cuda": Cuda,
}
_EXPECTED = {
    "string_type": "text in quotes",
    "tuple_type": "a list in [brackets]",
    "dict_type": "a table",
    "model_type": "a table",
    "bool_type": "true or false, without quotes",
    "int_type": "a whole number",
    "float_type": "a number",
}


class Stack(StackFile):
    path: Path

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def lock_path(self) -> Path:
        return self.path.with_suffix(".lock")

    def source(self, name: str) -> Source:
        return self.sources[self.source_name(name)]

    def source_name(self, name: str) -> str:
        """The key in `sources` that `name` means, however it is spelled."""
        for key in self.sources:
            if canonicalize_name(key) == canonicalize_name(name):
                return key
        for key, source in self.sources.items():
            if source.distribution and canonicalize_name(source.distribution) == canonicalize_name(name):
                return key
        raise InputError(f"{self.path}: there is no source {name!r}. {_hint(name, self.sources)}")

    def distribution(self, name: str) -> str:
        """A source's name in the lock and on the index."""
        return canonicalize_name(self.source(name).distribution or self.source_name(name))

    def concerns(self, requirement: Requirement) -> bool:
        """Whether the requirement's marker, if it has one, holds on the nodes."""
        nodes = {
            "implementation_name": "cpython",
            "implementation_version": f"{self.python}.0",
            "os_name": "posix",
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "platform_release": "",
            "platform_system": "Linux",
            "platform_version": "",
            "python_full_version": f"{self.python}.0",
            "python_version": self.python,
            "sys_platform": "linux",
        }
        try:
            return requirement.marker is None or requirement.marker.evaluate(nodes)
        except (ValueError, KeyError):
            raise InputError(f"{self.path}: the marker of {requirement} has no answer. Mend it.") from None

    def with_patches(self, entries: Iterable[PatchEntry]) -> "Stack":
        return self.model_copy(update={"patches": tuple(entries)})

    def patch_path(self, entry: PatchEntry) -> Path:
        """Where one of the operator's own patches lies."""
        return self.path.parent / os.path.expanduser(str(entry.path))

    def with_source(self, name: str, pin: str) -> "Stack":
        """This stack with one source at another version or, for a git source, another commit."""
        key = self.source_name(name)
        source = self.sources[key]
        if source.archive:
            raise InputError(f"{self.path}: {key} is an archive. Edit its archive and sha256 there.")
        fields = source.model_dump() | {"commit" if source.git else "version": pin}
        try:
            return self.model_copy(update={"sources": self.sources | {key: Source.model_validate(fields)}})
        except ValidationError as error:
            raise InputError(f"{key}: {_explain(error.errors()[0])}") from None


def load_stack(path: Path | str) -> Stack:
    path = Path(path).absolute()
    data = _read(path)
    if isinstance(found := data.get("format"), int) and found > FORMAT:
        raise InputError(f"{path}: format {found} is newer than this sparkfleet reads. Upgrade sparkfleet.")
    try:
        stack = Stack.model_construct(**dict(StackFile.model_validate(data)), path=path)
        problems = list(_cross_check(stack))
    except ValidationError as error:
        problems = [f"{_place(detail)}: {_explain(detail)}" for detail in error.errors()]
    if problems:
        raise InputError("\n".join(f"{path}: {problem}" for problem in problems[:20]))
    return stack


def locate_stack(name: str, *, to_write: bool = False) -> Path:
    """The file of the stack that a command line names."""
    path = stack_path(name).absolute()
    if name == path.name and not os.path.lexists(path) and os.path.isfile(stack_path(path.stem)):
        raise InputError(f"{path}: no such stack. To look it up by name, write {path.stem}.")
    is_bundled = not is_path(name) and path.parent != lab_stacks()
    if to_write and is_bundled and path.exists():
        raise InputError(
            f"This folder has no stack {name}, and {path} is sparkfleet's own. "
            "Run this in a project: `sparkfleet init DIR` makes one."
        )
    return path


def find_stack(name: str) -> Stack:
    return load_stack(locate_stack(name))


def _read(path: Path) -> dict[str, Any]:
    remedy = "Name the stack's .toml file."
    if path.suffix == ".lock":
        raise InputError(f"{path}: that is the name of a lock. {remedy}")
    try:
        return tomllib.loads(read_text(path, 1, remedy))
    except FileNotFoundError:
        others = [file.name for file in path.parent.glob("*.toml")]
        raise InputError(f"{path}: no such stack. {_hint(path.name, others)}") from None
    except InputError:
        raise
    except ValueError as error:  # Python's limit on digits, besides TOML's own errors.
        raise InputError(f"{path}: not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(f"{path}: nested far deeper than a stack is.") from None


def _cross_check(stack: Stack) -> Iterator[str]:
    names = [canonicalize_name(source.distribution or key) for key, source in stack.sources.items()]
    excluded = {canonicalize_name(name) for name in stack.exclude}
    for name in dict.fromkeys(names):
        if names.count(name) > 1:
            yield f"sources: {name} is there twice. Keep one."
        if name in excluded:
            yield f"exclude: {name} is also a source. Take it out of one of the two."
    for number, patch in enumerate(stack.patches, 1):
        if patch.source and patch.source not in stack.sources:
            hint = _hint(patch.source, stack.sources)
            yield f"patches[{number}].source: there is no source {patch.source!r}. {hint}"


def _place(detail: ErrorDetails) -> str:
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in detail["loc"])
    return "".join(part for part in parts if part != ".[key]").removeprefix(".")


def _explain(detail: ErrorDetails) -> str:
    kind, place = detail["type"], detail["loc"]
    if kind == "extra_forbidden":
        table = _TABLES[place[0]] if len(place) > 1 else StackFile
        if table is not StackFile and place[-1] in StackFile.model_fields:
            return "belongs at the top of the file, above the first [table]."
        return f"unknown key. {_hint(str(place[-1]), table.model_fields)}"
    if kind == "missing":
        example = {"format": FORMAT, "machine": '"aarch64"', "python": '"3.12"'}[str(place[-1])]
        return f"missing. Add it at the top, as in {place[-1]} = {example}."
    if kind == "value_error":
        return f"{detail['ctx']['error']}."
    if place == ("patches",):
        return "write each patch as a [[patches]] table, with two brackets."
    if kind == "literal_error":
        return f"expected {detail['ctx']['expected']}, found {quoted(detail['input'])}."
    if kind in _EXPECTED:
        # Flags, variables and whole tables may hold secrets.
        is_private = "engine" in place or "env" in place or isinstance(detail["input"], dict | list)
        found = "" if is_private else f", found {quoted(detail['input'])}"
        return f"expected {_EXPECTED[kind]}{found}."
    return f"{detail['msg'].removeprefix('Input ')}."


def _hint(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    if close := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {close[0]}?"
    return f"Known: {', '.join(choices) or 'none'}."
