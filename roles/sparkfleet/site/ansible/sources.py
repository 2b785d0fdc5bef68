"""Parses inventory sources, and notes what Ansible passes over with a warning or in silence."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ansible import constants
from ansible.errors import AnsibleError
from ansible.inventory.data import InventoryData
from ansible.inventory.manager import InventoryManager
from ansible.plugins.loader import inventory_loader
from ansible.utils.display import Display

from sparkfleet.site.ansible.errors import describe, place_of
from sparkfleet.site.ansible.ranges import limit_ranges
from sparkfleet.site.ansible.vault import Loader
from sparkfleet.site.wording import PREFIX
from sparkfleet_runtime.errors import InputError

# A line under [group:vars]. The engine's flags have comments of their own.
_COMMENTED = re.compile(rf"({PREFIX}(?!engine_args)\w+|ansible_user|ansible_host)\s*=.*\s[#;](\s|$)")


class Sources:
    """Hooks into Ansible for the rest of this process, since files of variables are read on demand."""

    def __init__(self, sources: list[str], loader: Loader) -> None:
        self._repeated_keys: dict[tuple[str, str], None] = {}  # (place, key)
        self._skipped_keys: dict[tuple[str, str, str], None] = {}  # (file, group, key)
        self._listings: Counter[tuple[str, str, str]] = Counter()  # (file, group, host)
        self._commented: dict[tuple[str, str], None] = {}  # (place, variable)
        self._failures: dict[str, BaseException] = {}  # by plugin
        self.inventory = InventoryManager(loader, sources, parse=False)
        self._hook()
        try:
            self.inventory.parse_sources(cache=True)
        except AnsibleError as error:
            raise InputError(self._unparsed(error) if self._file else describe(error)) from None

    def slips(self, group: Any) -> Iterator[str]:
        """Describes the likely mistakes in the inventory's files that concern this group's hosts."""
        hosts = {host.name for host in group.get_hosts()}
        inner = {child.name for child in group.get_descendants(include_self=True)}
        related = inner | {parent.name for host in group.get_hosts() for parent in host.get_groups()}
        twice = [(file, h) for (file, g, h), times in self._listings.items() if times > 1 and g in inner]
        for place, name in (*self._repeated_keys, *twice):
            if name in hosts:
                yield f"{place}: {name} is listed twice. List it once; its variables can go in host_vars."
            elif name.startswith(PREFIX) or name in inner:
                yield f"{place}: {name} is there twice, and Ansible drops the first. Keep one."
        for place, name in self._commented:
            yield f"{place}: Ansible takes the comment for a part of {name}. Move it, or quote the value."
        for file, name, key in self._skipped_keys:
            if name in related:
                yield f"{file}: the group {name} has a key {key}. Only hosts, vars and children count."

    @property
    def _file(self) -> str:
        return str(self.inventory._inventory.current_source or "")

    def _hook(self) -> None:
        add_host = InventoryData.add_host
        ini = inventory_loader.get("ini", class_only=True)
        parse_variable = ini._parse_variable_definition

        def count(data: Any, host: str, group: str | None = None, port: int | None = None) -> Any:
            self._listings[self._file, str(group), str(host)] += 1
            return add_host(data, host, group, port)

        def fail_at_line(plugin: Any, message: str) -> None:
            raise AnsibleError(message, obj=plugin._origin)

        def note_comment(plugin: Any, line: str) -> Any:
            name, value = parse_variable(plugin, line)
            # Text in quotes comes back without them, and so is not how the line ends.
            is_unquoted = isinstance(value, str) and line.endswith(value)
            if is_unquoted and _COMMENTED.match(line):
                self._commented[place_of(plugin._origin), str(name)] = None
            return name, value

        InventoryData.add_host = count
        limit_ranges()
        ini._raise_error = fail_at_line
        ini._parse_variable_definition = note_comment
        Display().warning = self._warned
        Display().error_as_warning = self._failed
        constants.INVENTORY_ANY_UNPARSED_IS_FAILED = True

    def _warned(self, msg: str, *_: object, obj: object = None, **__: object) -> None:
        if msg.startswith("Found duplicate mapping key"):
            self._repeated_keys[place_of(obj), str(obj)] = None
        elif skipped := re.match(r"Skipping (?:unexpected )?key \((.*?)\) in group \((.*?)\)", msg):
            self._skipped_keys[self._file, skipped[2], skipped[1]] = None

    def _failed(self, msg: str | None, exception: BaseException, **_: object) -> None:
        if plugin := re.search(r"with '(\w+)' plugin", msg or ""):
            self._failures[plugin[1]] = exception

    def _unparsed(self, error: BaseException) -> str:
        """Every plugin has had a try. Only the complaint of the one that the file is meant for helps."""
        file = Path(self._file)
        try:
            text = file.read_text(encoding="utf-8-sig")
        except OSError as reason:
            return f"{file}: {reason.strerror}. Name an inventory that you can read."
        except UnicodeDecodeError:
            return f"{file}: not UTF-8 text. Save it as UTF-8."
        if text.startswith("#!"):
            plugin = "script"
        elif file.suffix.lower() in (".yml", ".yaml", ".json") or re.search(r"^\w+:\s*$", text, re.MULTILINE):
            plugin = "auto" if re.search(r"^plugin:", text, re.MULTILINE) else "yaml"
        else:
            plugin = "ini"
        if plugin == "yaml" and plugin not in self._failures:
            return f"{file}: Ansible reads YAML only from a file whose name ends in .yml or .yaml. Rename it."
        return describe(self._failures.get(plugin, error), str(file))
