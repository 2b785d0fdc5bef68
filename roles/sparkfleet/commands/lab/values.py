"""One host's settings, each with where it came from, and with its secrets masked."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

from pydantic import SecretStr

from sparkfleet.commands.lab.blame import place_in
from sparkfleet.commands.lab.places import Place, place_of
from sparkfleet.commands.lab.reading import Reading
from sparkfleet.site import engine_flags, engine_rules, recipes, secrets
from sparkfleet.site.access import TLS_SETTINGS
from sparkfleet.site.engine_flags import Flag
from sparkfleet.site.fleet import ClusterSpec
from sparkfleet.site.host_settings import read_values
from sparkfleet.site.profiles import layering
from sparkfleet.site.settings import PREFIX, Settings
from sparkfleet.site.settings.fields import FromEnvironment
from sparkfleet.site.stack import Stack
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.masking import MASK

ARGS, ENV = f"{PREFIX}engine_args", f"{PREFIX}engine_env"


class Origin(TypedDict):
    kind: str
    name: str | None  # of the profile, the stack, the variable or the flag
    file: str | None
    line: int | None


class Value(TypedDict):
    value: Any
    known: bool  # False if it is in a vault that is closed
    origin: Origin


def origin(kind: str, name: str | None = None, place: Place | None = None) -> Origin:
    return Origin(
        kind=kind, name=name, file=place.file if place else None, line=place.line if place else None
    )


class HostValues:
    def __init__(self, reading: Reading, spec: ClusterSpec, host: str) -> None:
        self.settings = spec.members[host]
        self._reading = reading
        self._spec = spec
        self._host = host
        self._data = reading.hosts[host]
        self._overridden = layering.overrides(self._data)
        self._profile_values = spec.profile.values if spec.profile else {}
        self._aside = layering.set_aside(self._data, spec.profile) if spec.profile else []
        if isinstance(written := self._data.get(ARGS), SecretStr):
            # The text is known as a secret, and its words are shown one by one.
            for flag in engine_flags.parse(_words(written)):
                secrets.hide(*(value for value in flag.values if not masking.is_amount(value)))

    def all(self) -> dict[str, Value]:
        return {PREFIX + name: self.value(name) for name in sorted(Settings.model_fields)}

    def value(self, name: str) -> Value:
        variable = PREFIX + name
        source = self._origin(name)
        if self.is_unread(name):
            return Value(value=None, known=False, origin=source)
        value = getattr(self.settings, name)
        if variable in (ENV, f"{PREFIX}api_keys"):
            shown: object = dict.fromkeys(value, MASK)
        elif variable == ARGS:
            shown = masked_words(value)
        elif self.is_secret(name) and not (name in TLS_SETTINGS and isinstance(value, Path)):
            shown = MASK
        else:
            shown = _as_json(value)
        return Value(value=shown, known=True, origin=source)

    def is_unread(self, name: str) -> bool:
        variable = PREFIX + name
        if variable not in self._reading.gaps.unread(self._host) or variable in self._overridden:
            return False
        # A profile adds to the inventory's flags and variables, and replaces the rest.
        return variable in (ARGS, ENV) or variable not in (*self._profile_values, *self._aside)

    def is_secret(self, name: str) -> bool:
        """By the value as it was written, since validation may give a secret another spelling."""
        if self._origin(name)["kind"] != "inventory":
            return False
        written = self._data.get(PREFIX + name)
        # Of the vault's values, only text is among the secrets that a run knows.
        if isinstance(written, int | float):
            return self._reading.is_vaulted(self._host, PREFIX + name)
        return isinstance(written, SecretStr)

    def own_flags(self) -> Iterator[tuple[Flag, Origin]]:
        """Those of sparkfleet_engine_args, which a profile and the inventory or --data may share."""
        in_profile = _flag_words(self._profile_values.get(ARGS))
        in_data = _flag_words(self._data.get(ARGS)) if ARGS in self._overridden else []
        for flag in engine_flags.parse(recipes.command(self.settings.engine_args).args):
            is_profiles = flag.words in in_profile and flag.words not in in_data
            yield flag, self._of_profile(ARGS) if is_profiles else self._of_data(ARGS)

    def variable_origin(self, name: str) -> Origin:
        """Of one entry of sparkfleet_engine_env."""
        in_profile = self._profile_values.get(ENV, {})
        is_overridden = ENV in self._overridden and name in self._data[ENV]
        if isinstance(in_profile, dict) and name in in_profile and not is_overridden:
            return self._of_profile(ENV)
        return self._of_data(ENV)

    def _origin(self, name: str) -> Origin:
        variable = PREFIX + name
        if variable in self._profile_values and variable not in self._overridden:
            return self._of_profile(variable)
        # A blank value counts as none.
        alone, _ = read_values({variable: self._data.get(variable)})
        is_written = (alone and alone.model_fields_set) or variable in self._reading.gaps.unread(self._host)
        if is_written and variable not in self._aside:
            return self._of_data(variable)
        for mark in Settings.model_fields[name].metadata:
            if isinstance(mark, FromEnvironment) and os.environ.get(mark.variable, "").strip():
                return origin("environment", mark.variable)
        for flag, source in reversed([*stack_flags(self._spec.stack), *self.own_flags()]):
            if engine_rules.STAND_INS.get(flag.name) == name:
                return source | {"kind": "flag", "name": flag.name}
        return origin("default")

    def _of_profile(self, variable: str) -> Origin:
        assert self._spec.profile
        return origin("profile", self._spec.profile.name, place_in(self._spec.profile, variable))

    def _of_data(self, variable: str) -> Origin:
        if variable in self._overridden:
            return origin("data")
        return origin("inventory", place=self._reading.origin(self._host, variable))


def stack_flags(stack: Stack) -> Iterator[tuple[Flag, Origin]]:
    """Each with the lowest stack that has it so, since the others inherit it."""
    for flag in _engine_flags(stack):
        giver = stack
        while giver.base and flag in _engine_flags(giver.base):
            giver = giver.base
        yield flag, stack_origin(giver)


def stack_origin(stack: Stack) -> Origin:
    return origin("stack", stack.name, place_of(stack.path))


def masked_words(words: Sequence[str]) -> list[str]:
    """A secret that is too short to be masked within a text is masked where it is a whole value."""
    shown = []
    for word in words:
        name, sign, value = word.partition("=") if word.startswith("-") else ("", "", word)
        is_whole = secrets.is_known(value) and not masking.is_amount(value)
        shown.append(name + sign + MASK if is_whole else secrets.masked(word))
    return shown


def _engine_flags(stack: Stack) -> list[Flag]:
    return engine_flags.parse(recipes.command(stack.engine.args).args)


def _flag_words(written: object) -> list[list[str]]:
    return [flag.words for flag in engine_flags.parse(_words(written))]


def _words(written: object) -> Sequence[str]:
    settings, _ = read_values({ARGS: written})
    return settings.engine_args if settings else ()


def _as_json(value: object) -> object:
    if isinstance(value, SecretStr):
        return MASK
    if isinstance(value, tuple):
        return [_as_json(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    return MASK if secrets.is_known(str(value)) else secrets.masked(str(value))
