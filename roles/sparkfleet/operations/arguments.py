"""Turns the arguments of a patch operation into a patch."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from pyinfra.api.hiddenvalue import HiddenValue

from sparkfleet.patches.kinds.catalog import load_bundled, load_file, means_bundled
from sparkfleet.patches.kinds.options import NO_OPTIONS, Options
from sparkfleet.patches.verdicts import Patch
from sparkfleet_runtime.errors import InputError

Operation = TypeVar("Operation", bound=Callable[..., Any])

_LONGEST_TIMEOUT = 86400


def hiding_env(operation: Operation) -> Operation:
    """pyinfra prints the arguments of an operation that has no name, and `env` may hold a secret."""

    @wraps(operation)
    def call(*args: Any, **keywords: Any) -> Any:
        if isinstance(keywords.get("env"), Mapping):
            keywords["env"] = {name: _hidden(value) for name, value in keywords["env"].items()}
        return operation(*args, **keywords)

    return cast(Operation, call)


def load(src: str | os.PathLike[str], folder: str | None, options: Options) -> Patch:
    """A relative `src` starts from `folder`."""
    name = path_text("src", src)
    path = Path(folder or "", os.path.expanduser(name))
    if means_bundled(name, path):
        bundled = load_bundled(name)
        if options != NO_OPTIONS:
            raise InputError(f"{name} is a bundled patch, which takes only path and present.")
        return bundled
    return load_file(path, name, options)


def path_text(argument: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InputError(f"{argument} is {value!r}. Give a path.")
    return str(os.fspath(value))


def boolean(argument: str, value: object) -> bool:
    """Any text counts as true in Python, also "false" from an inventory."""
    if value not in (True, False):
        raise InputError(f"{argument} is {value!r}. Give True or False.")
    return bool(value)


def words(argument: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise InputError(f'{argument} takes a list, such as {argument}=["WORD"].')
    return tuple(map(str, value))


def texts(argument: str, value: object) -> dict[str, str]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f'{argument} takes a dict, such as {argument}={{"NAME": "VALUE"}}.')
    found = {}
    for name, item in value.items():
        text = item.unmask() if isinstance(item, HiddenValue) else item
        if not isinstance(name, str) or not isinstance(text, str):
            raise InputError(f"{argument}: {name} and its value must be text. Put them in quotes.")
        found[name] = text
    return found


def seconds(value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value <= _LONGEST_TIMEOUT:
        raise InputError(f"timeout is {value!r}. Give seconds, above 0 and up to {_LONGEST_TIMEOUT}.")
    return float(value)


def _hidden(value: Any) -> HiddenValue:
    return value if isinstance(value, HiddenValue) else HiddenValue(value)
