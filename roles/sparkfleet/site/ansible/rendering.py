"""Any variable of a host, rendered, as a tree in JSON that marks the parts which are secrets.

A tree is ["scalar", 1], ["bytes", HEX], ["list", [TREE]], ["dict", [[KEY, TREE]]] or ["secret", TREE].
"""

import re
from collections.abc import Mapping
from typing import Any

from ansible.errors import AnsibleError, AnsibleValueOmittedError
from ansible.plugins.loader import lookup_loader
from ansible.template import Templar

from sparkfleet.site.ansible.errors import describe
from sparkfleet.site.ansible.values import MAX_VALUES, is_huge
from sparkfleet.site.ansible.vault import Loader, VaultUse, is_inline_vault
from sparkfleet.site.wording import PREFIX
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node import masking

Tree = tuple[str, Any]

# These are secrets also outside the vault.
_PASSWORD = re.compile(
    r"ansible_(\w+_)?(pass|passwd|password|passphrase|private_key|secret|secret_key|token)"
    rf"|{PREFIX}(api_keys?|hub_token|tls_key|metrics_key)"
)


class _NeedsLookup(BaseException):
    """Ansible would catch an `Exception`, and `errors='ignore'` would then give a wrong value."""


class _SecretUse(VaultUse):
    def __init__(self, loader: Loader, passwords: Mapping[int, object]) -> None:
        super().__init__(loader)
        self._passwords = passwords

    def _notify(self, value: object) -> None:
        super()._notify(value)
        if id(value) in self._passwords:
            self._read.append(value)


class Renderer:
    """Hooks into Ansible for the rest of this process."""

    def __init__(self, loader: Loader, manager: Any) -> None:
        self._loader = loader
        self._passwords: dict[int, object] = {}  # as they are written, by their `id`
        self._with_lookups = True
        self._watch_variables(manager)
        self._watch_lookups()

    def tree(self, variables: dict[str, Any], name: str, with_lookups: bool) -> Tree | None:
        """None if it is omitted."""
        raw = variables[name]
        if is_huge(raw):
            raise InputError(f"holds over {MAX_VALUES} values. Check its aliases.")
        self._with_lookups = with_lookups
        try:
            return self._part(Templar(loader=self._loader, variables=variables), name, raw)
        except _NeedsLookup:
            raise InputError("its lookup runs when a deploy reads it.") from None
        except RecursionError:
            raise InputError("is nested too deeply. Flatten it.") from None
        finally:
            self._with_lookups = True

    def _part(self, templar: Any, name: str, raw: object) -> Tree | None:
        is_secret = (
            is_inline_vault(raw) or self._loader.is_from_encrypted_file(raw) or id(raw) in self._passwords
        )
        # Entry by entry, so that one secret does not make secrets of those beside it.
        if isinstance(raw, dict) and not is_secret:
            entries = [(key, self._part(templar, str(key), item)) for key, item in raw.items()]
            return "dict", [(key, tree) for key, tree in entries if tree]
        if isinstance(raw, list) and not is_secret:
            items = [self._part(templar, name, item) for item in raw]
            return "list", [tree for tree in items if tree]

        use = _SecretUse(self._loader, self._passwords)
        try:
            with use:
                value = templar.template(raw)
        except AnsibleValueOmittedError:
            return None
        except AnsibleError as error:
            may_be_secret = is_secret or bool(use.values or masking.in_variables({name: str(raw)}))
            raise InputError(describe(error, of_secret=may_be_secret)) from None
        # Ansible does not say where a boolean or None was written, so they are never secrets.
        if (is_secret or use.values) and not isinstance(value, bool | None):
            return "secret", _plain(value)
        return _plain(value)

    def _watch_variables(self, manager: Any) -> None:
        """A template may read another host's password, through `hostvars`."""
        get_vars = manager.get_vars

        def note_passwords(*args: Any, **options: Any) -> Any:
            variables = get_vars(*args, **options)
            for name, raw in variables.items():
                if isinstance(name, str) and _PASSWORD.fullmatch(name):
                    self._passwords[id(raw)] = raw
            return variables

        manager.get_vars = note_passwords

    def _watch_lookups(self) -> None:
        get = lookup_loader.get

        def get_if_allowed(*args: Any, **options: Any) -> Any:
            if not self._with_lookups:
                raise _NeedsLookup
            return get(*args, **options)

        lookup_loader.get = get_if_allowed


def _plain(value: object) -> Tree:
    if isinstance(value, Mapping):
        return "dict", [(key, _plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set):
        return "list", [_plain(item) for item in value]
    if isinstance(value, bytes):
        return "bytes", value.hex()
    return "scalar", value
