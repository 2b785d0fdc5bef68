"""Opens the vault, and notices which values come out of it, also by way of templates."""

import codecs
from pathlib import Path
from typing import Any

from ansible import constants
from ansible._internal._datatag._tags import Origin, VaultedValue
from ansible._internal._templating._access import NotifiableAccessContextBase
from ansible.cli import CLI
from ansible.errors import AnsibleError
from ansible.module_utils._internal._datatag import AnsibleTagHelper
from ansible.parsing.dataloader import DataLoader
from ansible.parsing.vault import AnsibleVaultError, EncryptedString, VaultLib, VaultSecretsContext

from sparkfleet.site.ansible.errors import describe


class Loader(DataLoader):  # type: ignore[misc]
    """Takes a file of variables that it cannot decrypt for an empty one, and notes that."""

    def __init__(self) -> None:
        super().__init__()
        self.password_mistake: str | None = None
        self.closed: dict[str, str] = {}  # why, by file
        self.decrypted: list[str] = []  # what lookups and filters have decrypted
        self._encrypted: set[str] = set()
        self._take_passwords()
        self._watch_decryption()

    def is_from_encrypted_file(self, value: object) -> bool:
        origin = Origin.get_tag(value)
        return bool(origin) and origin.path in self._encrypted

    def load_from_file(self, file_name: str, *args: Any, **options: Any) -> Any:
        before = len(self.decrypted)
        try:
            return super().load_from_file(file_name, *args, **options)
        except AnsibleVaultError as error:
            if not {"group_vars", "host_vars"} & set(Path(file_name).parts):
                raise
            self.closed[file_name] = describe(error, file_name)
            return None
        finally:
            del self.decrypted[before:]  # Its values count one by one, when they are used.

    def _decrypt_if_vault_data(self, data: bytes) -> tuple[bytes, bool]:
        # Ansible takes a BOM in YAML, but not in INI or before a vault's header.
        unmarked = AnsibleTagHelper.tag_copy(data, data.removeprefix(codecs.BOM_UTF8))
        content, was_plain = super()._decrypt_if_vault_data(unmarked)
        if was_plain:
            return content, True
        self._encrypted.add(Origin.get_tag(data).path)
        return AnsibleTagHelper.tag_copy(data, content.removeprefix(codecs.BOM_UTF8)), False

    def _take_passwords(self) -> None:
        try:
            passwords = CLI.setup_vault_secrets(
                self,
                vault_ids=list(constants.DEFAULT_VAULT_IDENTITY_LIST),
                ask_vault_pass=constants.DEFAULT_ASK_VAULT_PASS,
                auto_prompt=False,
            )
        except AnsibleError as error:
            self.password_mistake = describe(error)
            passwords = []
            VaultSecretsContext.initialize(VaultSecretsContext(passwords))
        self.set_vault_secrets(passwords)

    def _watch_decryption(self) -> None:
        decrypt = VaultLib.decrypt

        def note(vault: Any, ciphertext: Any) -> Any:
            plain = decrypt(vault, ciphertext)
            self.decrypted.append(plain.decode(errors="replace"))
            return plain

        VaultLib.decrypt = note


class VaultUse(NotifiableAccessContextBase):  # type: ignore[misc]
    """While it is entered, Ansible reports to it every value that a template reads."""

    _type_interest = frozenset({Origin, VaultedValue, EncryptedString})

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._start = len(loader.decrypted)
        self._read: list[object] = []

    @property
    def values(self) -> list[object]:
        """Returns the values that came from the vault."""
        return [*self._read, *self._loader.decrypted[self._start :]]

    def _notify(self, value: object) -> None:
        if is_inline_vault(value) or self._loader.is_from_encrypted_file(value):
            self._read.append(value)


def is_inline_vault(value: object) -> bool:
    return isinstance(value, EncryptedString) or bool(VaultedValue.is_tagged_on(value))
