"""Parses inventory sources. What Ansible would pass over with a warning, or in silence, is noted."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ansible import constants
from ansible.cli import CLI
from ansible.errors import AnsibleError
from ansible.inventory.data import InventoryData
from ansible.inventory.manager import InventoryManager
from ansible.parsing.dataloader import DataLoader
from ansible.utils.display import Display

from sparkfleet.site.ansible.errors import describe, place_of
from sparkfleet_runtime.errors import InputError

_REPEATED_KEY = "Found duplicate mapping key "


class Sources:
    """A context in which Ansible's warnings are collected, since variable files are read on demand."""

    def __init__(self) -> None:
        self.loader = DataLoader()
        self.repeated_keys: dict[tuple[str, str], None] = {}  # (place, key)
        self._listings: Counter[tuple[str, str, str]] = Counter()  # (file, group, host)

    def parse(self, sources: list[str]) -> Any:
        secrets = CLI.setup_vault_secrets(
            self.loader,
            vault_ids=list(constants.DEFAULT_VAULT_IDENTITY_LIST),
            ask_vault_pass=constants.DEFAULT_ASK_VAULT_PASS,
            auto_prompt=False,
        )
        self.loader.set_vault_secrets(secrets)
        failures: list[BaseException] = []
        add_host = InventoryData.add_host

        def count(data: Any, host: str, group: str | None = None, port: int | None = None) -> Any:
            self._listings[str(data.current_source), str(group), str(host)] += 1
            return add_host(data, host, group, port)

        def warning(message: str, *_: object, obj: object = None, **__: object) -> None:
            if message.startswith(_REPEATED_KEY):
                self.repeated_keys[place_of(obj), str(obj)] = None

        with (
            patch.object(InventoryData, "add_host", count),
            patch.object(Display(), "warning", warning),
            patch.object(Display(), "error_as_warning", lambda msg, exception: failures.append(exception)),
            patch.object(constants, "INVENTORY_ANY_UNPARSED_IS_FAILED", True),
        ):
            inventory = InventoryManager(self.loader, sources, parse=False)
            try:
                inventory.parse_sources(cache=True)
            except AnsibleError as error:
                file = inventory._inventory.current_source
                raise InputError(_unparsed(Path(file), failures) if file else describe(error)) from None
        return inventory

    def repeated_hosts(self, groups: set[str]) -> Iterator[tuple[str, str]]:
        """The place and name of each host that one file lists twice in one of these groups."""
        for (file, group, host), times in self._listings.items():
            if times > 1 and group in groups:
                yield file, host


def _unparsed(file: Path, failures: list[BaseException]) -> str:
    """Every plugin has had a try. Only the complaint of the one that the file is meant for helps."""
    try:
        text = file.read_text(encoding="utf-8")
    except OSError as error:
        return f"{file}: {error.strerror}. Name an inventory that you can read."
    except UnicodeDecodeError:
        return f"{file}: not UTF-8 text. Save it as UTF-8."
    is_yaml = file.suffix in constants.YAML_FILENAME_EXTENSIONS and bool(file.suffix)
    if text.startswith("\ufeff") and not is_yaml:
        return f"{file}: starts with a byte order mark (BOM), which Ansible refuses. Save it without one."
    plugin = "'yaml'" if is_yaml else "'ini'"
    return f"{file} {plugin} {[describe(failure) for failure in failures]}"
