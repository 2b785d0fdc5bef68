"""One host's data as `Settings`, with its mistakes in the inventory's own terms."""

import os
from collections.abc import Iterator, Mapping
from typing import get_args

from pydantic import SecretStr, ValidationError
from pydantic_core import ErrorDetails

from sparkfleet.site.settings import PREFIX, Settings
from sparkfleet.site.settings.fields import FromEnvironment, Section
from sparkfleet.site.wording import closest

_EXPECTED = {
    "string_type": "text",
    "path_type": "a path",
    "tuple_type": "a list",
    "dict_type": "a mapping of names to values",
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_type", "float_parsing", "finite_number"), "a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
}
_KINDS = {str: "text", dict: "a mapping", list: "a list", tuple: "a list", type(None): "nothing"}


def read_settings(data: Mapping[str, object]) -> tuple[Settings | None, list[str]]:
    """The settings, unless a value is unusable, and the mistakes."""
    mistakes = list(_misspellings(data))
    given = {name: data.get(PREFIX + name) for name in Settings.model_fields}
    given = {name: _plain(value) for name, value in given.items() if not _is_blank(value)}
    try:
        settings = Settings.model_validate(dict(_from_environment()) | given)
    except ValidationError as error:
        return None, mistakes + [f"{_place(detail)}: {_explain(detail)}." for detail in error.errors()]
    sections = [section for section in Settings.__bases__ if issubclass(section, Section)]
    return settings, mistakes + [text for section in sections for text in section.conflicts(settings)]


def is_secret(name: str) -> bool:
    return _mentions_secret(Settings.model_fields[name].annotation)


def _mentions_secret(annotation: object) -> bool:
    return annotation is SecretStr or any(map(_mentions_secret, get_args(annotation)))


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def _is_blank(value: object) -> bool:
    text = _plain(value)
    return text is None or (isinstance(text, str) and not text.strip())


def _from_environment() -> Iterator[tuple[str, str]]:
    for name, field in Settings.model_fields.items():
        for mark in field.metadata:
            if isinstance(mark, FromEnvironment) and os.environ.get(mark.variable, "").strip():
                yield name, os.environ[mark.variable]


def _misspellings(data: Mapping[str, object]) -> Iterator[str]:
    for key in data:
        if key.startswith(PREFIX) and key.removeprefix(PREFIX) in Settings.model_fields:
            continue
        if name := _after_prefix(key):
            meant = closest(name, Settings.model_fields)
            hint = f"Did you mean {PREFIX}{meant}?" if meant else "docs/settings.md lists them all."
            yield f"{key} is not a setting. {hint}"


def _after_prefix(key: str) -> str | None:
    """What follows our prefix, or a slip of it before a real setting. None for somebody else's variable."""
    key = key.lower().replace("-", "_")
    if key.startswith(PREFIX):
        return key.removeprefix(PREFIX)
    for name in sorted(Settings.model_fields, key=len, reverse=True):
        start = key.removesuffix(name)
        if start != key and abs(len(start) - len(PREFIX)) < 2 and closest(start, [PREFIX], cutoff=0.85):
            return name
    return None


def _place(detail: ErrorDetails) -> str:
    name, *inner = detail["loc"]
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in inner if part != "[key]")
    return f"{PREFIX}{name}{''.join(parts)}"


def _explain(detail: ErrorDetails) -> str:
    kind, value = detail["type"], detail["input"]
    if kind == "value_error":
        return str(detail["ctx"]["error"]).removesuffix(".")
    if kind == "string_type" and isinstance(value, int | float):
        read_as = "true or false" if isinstance(value, bool) else "a number, which can change its digits"
        return f"expected text, but it was read as {read_as}. Put it in quotes"
    # Arguments and variables may hold secrets of their own, so only single values are shown.
    shown = isinstance(value, str | int | float) and kind not in ("dict_type", "tuple_type")
    secret = is_secret(str(detail["loc"][0]))
    found = f"{value!r:.60}" if shown and not secret else _KINDS.get(type(value), "another kind of value")
    if kind == "literal_error":
        return f"expected {detail['ctx']['expected']}, found {found}"
    if kind in _EXPECTED:
        return f"expected {_EXPECTED[kind]}, found {found}"
    return f"{detail['msg'].removeprefix('Input ')}, found {found}"
