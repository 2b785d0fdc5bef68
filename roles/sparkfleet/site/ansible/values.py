"""One host's variables, rendered, with the secrets among them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from ansible import constants
from ansible.errors import AnsibleError, AnsibleValueOmittedError
from ansible.parsing.vault import b_HEADER
from ansible.template import Templar

from sparkfleet.site.ansible.errors import describe
from sparkfleet.site.ansible.vault import Loader, VaultUse, is_inline_vault
from sparkfleet.site.wording import PREFIX
from sparkfleet_runtime.node import masking

MAX_VALUES = 10_000
_OMITTED = object()  # What `{{ omit }}` gives.
_ARGUMENTS = f"{PREFIX}engine_args"
_VARIABLES = f"{PREFIX}engine_env"
_PEM = (f"{PREFIX}tls_certificate", f"{PREFIX}tls_key")
# These name what every user of a node can see. Standing in an encrypted file does not make them secrets.
_PUBLIC = {
    f"{PREFIX}{name}"
    for name in ("api_host", "backend", "cluster", "fabric", "root", "served_name", "skip_checks", "stack")
}


class Values:
    """Only the variables that are asked for are rendered, so that others' may be undefined."""

    def __init__(self, loader: Loader, raw: dict[str, Any]) -> None:
        self.raw = raw
        self.unread: dict[str, str] = {}  # why, by name
        self.secrets: list[str] = []
        self._loader = loader
        self._templar = Templar(loader=loader, variables=raw)

    def rendered(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self._variable(name) for name in names if name in self.raw}

    def option(self, kind: str, plugin: str, name: str) -> Any:
        """As Ansible finds it: in variables, the environment, ansible.cfg or its defaults."""
        definition = constants.config.get_configuration_definitions(kind, plugin)[name]
        variables = self.rendered(entry["name"] for entry in definition.get("vars", ()))
        try:
            return constants.config.get_config_value(
                name, plugin_type=kind, plugin_name=plugin, variables=variables
            )
        except AnsibleError:
            expected = "a whole number" if definition.get("type") in ("int", "integer") else "a single value"
            self.unread[[name, *variables][-1]] = f"expected {expected}."
            return None

    def _variable(self, name: str) -> object:
        raw = self.raw[name]
        if is_huge(raw):
            self.unread[name] = f"holds over {MAX_VALUES} values. Check its aliases."
            return None
        # Entry by entry, so that one secret does not make secrets of those beside it.
        if isinstance(raw, dict):
            entries = {key: self._render(name, item, str(key)) for key, item in raw.items()}
            value: object = {key: item for key, item in entries.items() if item is not _OMITTED}
        elif isinstance(raw, list):
            items = [self._render(name, item) for item in raw]
            value = [item for item in items if item is not _OMITTED]
        else:
            value = self._render(name, raw)
        return None if name in self.unread or value is _OMITTED else value

    def _render(self, name: str, raw: object, key: str = "") -> object:
        use = VaultUse(self._loader)
        in_encrypted_file = self._loader.is_from_encrypted_file(raw)
        try:
            with use:
                value = self._templar.template(raw)
                # No other process has the vault's password.
                if name in _PEM and (file := _encrypted_file(value)):
                    value = self._loader.get_text_file_contents(file)
        except AnsibleValueOmittedError:
            return _OMITTED
        except AnsibleError as error:
            written = {key or name: raw if isinstance(raw, str) else "?"}
            is_secret = bool(masking.in_variables(written)) or in_encrypted_file or bool(use.values)
            self.unread[name] = describe(error, of_secret=is_secret)
            return None
        if not name.startswith(PREFIX):
            return value
        if use.values or is_inline_vault(raw):
            self._note(name, [value, *use.values])
            if name == _ARGUMENTS and not in_encrypted_file:
                self.unread[name] = (
                    "holds a value from the vault, which would show in the nodes' process lists. "
                    f"Pass a secret in {_VARIABLES}, and write other values outside the vault."
                )
        elif in_encrypted_file and name not in _PUBLIC:
            self._note(name, [value])
        return value

    def _note(self, name: str, values: list[object]) -> None:
        for leaf in _leaves(values):
            if name == _ARGUMENTS:
                self.secrets.extend(_flag_values(str(leaf)))
            elif isinstance(leaf, str) or name == _VARIABLES:
                self.secrets.append(str(leaf))


def _encrypted_file(value: object) -> str | None:
    """The file that the value names, if that is in the vault."""
    path = os.path.abspath(os.path.expanduser(str(value).strip()))
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return path if b_HEADER in file.read(len(b_HEADER) + 3) else None  # A BOM may come first.
    return None


def _flag_values(text: str) -> Iterator[str]:
    for word in text.split():
        value = word.partition("=")[2] if word.startswith("-") else word
        if not masking.is_amount(value):
            yield value.strip("'\"")


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict):
        value = list(dict.values(value))  # Ansible's own method would render entries that nobody uses.
    if isinstance(value, list):
        for item in list.__iter__(value):
            yield from _leaves(item)
    elif isinstance(value, str | int | float):
        yield value


def is_huge(value: object) -> bool:
    found = [value]
    for item in found:
        if isinstance(item, dict | list):
            found.extend(item.values() if isinstance(item, dict) else item)
        if len(found) > MAX_VALUES:
            return True
    return False
