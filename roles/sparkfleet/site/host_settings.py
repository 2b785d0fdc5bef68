"""One host's data as `Settings`, with its mistakes in the inventory's own terms."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

from pydantic import SecretStr, ValidationError
from pydantic_core import ErrorDetails

from sparkfleet.site import secrets
from sparkfleet.site.access import TLS_SETTINGS
from sparkfleet.site.settings import PREFIX, Settings
from sparkfleet.site.settings.fields import FromEnvironment, Section, is_pem
from sparkfleet.site.wording import closest
from sparkfleet_runtime.node import masking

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


class Hidden(SecretStr):
    """A value that pyinfra may not print, since it may be a secret."""

    def to_json(self) -> str:
        """What `debug-inventory` prints."""
        return str(self)


def read_settings(
    data: Mapping[str, object], default_key: SecretStr | None = None
) -> tuple[Settings | None, list[str]]:
    """The settings, unless a value is unusable, and the mistakes."""
    settings, mistakes = read_values(data, dict(_from_environment()))
    if not settings:
        return None, mistakes
    if default_key and not settings.api_key:
        settings = settings.model_copy(update={"api_key": default_key})
    sections = [section for section in Settings.__bases__ if issubclass(section, Section)]
    return settings, mistakes + [text for section in sections for text in section.conflicts(settings)]


def read_values(
    data: Mapping[str, object], environment: Mapping[str, str] | None = None
) -> tuple[Settings | None, list[str]]:
    """As `read_settings`, for a part of a host's data. So each value is judged by itself."""
    mistakes = list(misspellings(data))
    try:
        settings = Settings.model_validate(_given(data, environment or {}))
    except ValidationError as error:
        return None, mistakes + [f"{_place(detail)}: {_explain(detail)}." for detail in error.errors()]
    secrets.hide_in_launch(settings.engine_args, settings.engine_env)
    return settings, mistakes


def usable_settings(data: Mapping[str, object]) -> Settings:
    """Returns the host's settings, with the default in the place of each value that is wrong."""
    given = _given(data, dict(_from_environment()))
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        wrong = {detail["loc"][0] for detail in error.errors()}
    return Settings.model_validate({name: value for name, value in given.items() if name not in wrong})


def is_secret(name: str) -> bool:
    """A name that is no setting may be a slip of a secret one."""
    field = Settings.model_fields.get(name)
    return field is None or _mentions_secret(field.annotation)


def _given(data: Mapping[str, object], environment: Mapping[str, str]) -> dict[str, object]:
    given: dict[str, object] = dict(environment)
    for name in Settings.model_fields:
        if not _is_blank(value := data.get(PREFIX + name)):
            given[name] = value
    for name, value in given.items():
        _hide(name, value)
    return {name: _plain(value) for name, value in given.items()}


def _hide(name: str, value: object) -> None:
    """Notes a setting's secrets before it is validated, since validation's messages quote values."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _hide(name, item)
        return
    text = _plain(value)
    if not isinstance(text, str):
        return
    is_folder = name == "wheelhouse" and "://" not in text
    is_file = name in TLS_SETTINGS and not is_pem(text)
    # A plain pyinfra inventory has no vault, and marks its secrets with pydantic's type.
    if (is_secret(name) and not (is_folder or is_file)) or type(value) is SecretStr:
        secrets.hide(text)
    secrets.hide(*masking.in_urls(text))


def _mentions_secret(annotation: object) -> bool:
    return annotation is SecretStr or any(map(_mentions_secret, get_args(annotation)))


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def _is_blank(value: object) -> bool:
    text = _plain(value)
    return text is None or (isinstance(text, str) and not text.removeprefix("\ufeff").strip())


def _from_environment() -> Iterator[tuple[str, str]]:
    for name, field in Settings.model_fields.items():
        for mark in field.metadata:
            if isinstance(mark, FromEnvironment) and os.environ.get(mark.variable, "").strip():
                yield name, os.environ[mark.variable]


def misspellings(variables: Iterable[str]) -> Iterator[str]:
    for key in variables:
        if key.startswith(PREFIX) and key.removeprefix(PREFIX) in Settings.model_fields:
            continue
        if name := _after_prefix(key):
            meant = closest(_name_part(name), Settings.model_fields)
            if _name_part(key) != key:
                yield f"{_name_part(key)} and its value were read as one name. Write `name: value`."
            elif meant:
                yield f"{key} is not a setting. Did you mean {PREFIX}{meant}?"
            else:
                known = ", ".join(sorted(Settings.model_fields))
                yield f"{key} is not a setting. After {PREFIX} may come: {known}."


def _name_part(key: str) -> str:
    """YAML takes `{NAME=value}` and `{NAME:value}` for a name with no value."""
    return re.split(r"[=:]", key, maxsplit=1)[0]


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
    place = f"{PREFIX}{name}"
    for part in inner:
        if isinstance(part, int):
            place += f"[{part + 1}]"
        elif part != "[key]":
            place += f".{_name_part(part)}"
    return place


def _may_show(detail: ErrorDetails) -> bool:
    """A quoted value is cut short and escaped, so that masking would no longer find a secret in it."""
    name, value = str(detail["loc"][0]), detail["input"]
    if is_secret(name) or name in ("engine_args", "engine_env"):
        return False
    if not isinstance(value, str):
        return isinstance(value, int | float)
    return "@" not in value and not secrets.holds_any(value)


def _explain(detail: ErrorDetails) -> str:
    kind, value = detail["type"], detail["input"]
    if kind == "value_error":
        text = str(detail["ctx"]["error"]).removesuffix(".")
        return text if _may_show(detail) else text.partition(", found ")[0]
    if kind == "string_type" and isinstance(value, int | float):
        read_as = "true or false" if isinstance(value, bool) else "a number, which can change its digits"
        return f"expected text, but it was read as {read_as}. Put it in quotes"
    found = f"{value!r:.60}" if _may_show(detail) else _KINDS.get(type(value), "another kind of value")
    if kind == "literal_error":
        return f"expected {detail['ctx']['expected']}, found {found}"
    if kind in _EXPECTED:
        return f"expected {_EXPECTED[kind]}, found {found}"
    return f"{detail['msg'].removeprefix('Input ')}, found {found}"
