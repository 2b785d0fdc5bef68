"""The hosts of the group `sparks`, each with the variables that concern us, decrypted and rendered."""

from collections.abc import Iterator
from typing import Any

from ansible import constants
from ansible.cli import CLI
from ansible.errors import AnsibleError
from ansible.plugins.loader import become_loader, connection_loader, init_plugin_loader
from ansible.template import Templar
from ansible.vars.hostvars import HostVars
from ansible.vars.manager import VariableManager

from sparkfleet.site.ansible import GROUP
from sparkfleet.site.ansible.errors import describe
from sparkfleet.site.ansible.sources import Sources
from sparkfleet.site.wording import PREFIX, closest, some
from sparkfleet_runtime.errors import InputError

_SSH_OPTIONS = (
    *("host", "port", "remote_user", "password", "private_key_file", "host_key_checking"),
    *("ssh_args", "ssh_common_args", "ssh_extra_args"),
)


def read(sources: list[str]) -> dict[str, Any]:
    """`mistakes` are lists of a message and its hosts. `hosts` is None if any value is missing."""
    try:
        init_plugin_loader()
        parsed = Sources()
        inventory = parsed.parse(sources)
        group = _sparks(inventory, sources)
        mistakes = [[message] for message in _repeats(parsed, group)]
        reader = _Reader(parsed.loader, inventory)
        hosts = [reader.host(host) for host in group.get_hosts()]
    except InputError as error:
        return {"hosts": None, "mistakes": [[str(error)]]}
    except AnsibleError as error:
        return {"hosts": None, "mistakes": [[describe(error)]]}
    return {"hosts": None if reader.mistakes else hosts, "mistakes": mistakes + reader.mistakes}


def _sparks(inventory: Any, sources: list[str]) -> Any:
    if GROUP in inventory.groups and inventory.groups[GROUP].get_hosts():
        return inventory.groups[GROUP]
    others = [name for name in inventory.groups if name not in ("all", "ungrouped", GROUP)]
    if near := [name for name in others if closest(name, [GROUP], cutoff=0.8)]:
        remedy = f"Did you mean {GROUP} where it says {near[0]}?"
    else:
        remedy = "List the hosts in it" + (f", or make one of {some(others)} its child." if others else ".")
    raise InputError(f"{', '.join(sources)}: no host is in the group {GROUP}. {remedy}")


def _repeats(parsed: Sources, group: Any) -> Iterator[str]:
    hosts = {host.name for host in group.get_hosts()}
    groups = {child.name for child in group.get_descendants(include_self=True)}
    for place, name in (*parsed.repeated_keys, *parsed.repeated_hosts(groups)):
        if name in hosts:
            yield f"{place}: {name} is listed twice. List it once, with all its variables."
        elif name.startswith(PREFIX):
            yield f"{place}: {name} is set twice, and Ansible would drop the first. Keep one."


class _Reader:
    def __init__(self, loader: Any, inventory: Any) -> None:
        self.mistakes: list[list[str]] = []
        self._loader = loader
        self._manager = VariableManager(loader=loader, inventory=inventory)
        HostVars(inventory, self._manager, loader)  # Registers itself as `hostvars`.
        # Loading a plugin declares its options, with the variables and ansible.cfg keys that set them.
        connection_loader.get("ssh", class_only=True)
        become_loader.get("sudo", class_only=True)
        self._become_password = _become_password_of_the_run()

    def host(self, host: Any) -> dict[str, Any]:
        raw = self._manager.get_vars(host=host)
        templar = Templar(loader=self._loader, variables=raw)

        def rendered(names: list[str]) -> dict[str, Any]:
            return {name: self._render(templar, host, name, raw[name]) for name in names if name in raw}

        def option(kind: str, plugin: str, name: str) -> Any:
            variables = rendered(_variables(kind, plugin, name))
            return constants.config.get_config_value(
                name, plugin_type=kind, plugin_name=plugin, variables=variables
            )

        connection = rendered(["ansible_connection"]).get("ansible_connection") or "ssh"
        if str(connection).rpartition(".")[2] not in ("ssh", "smart", "paramiko", "paramiko_ssh"):
            self.mistakes.append([f"ansible_connection is {connection}, but deploys need ssh.", host.name])
        names = [name for name in raw if isinstance(name, str)]
        return {
            "name": host.name,
            "groups": [group.name for group in host.get_groups()],
            "variables": dict.fromkeys(names) | rendered([name for name in names if name.startswith(PREFIX)]),
            "ssh": {name: option("connection", "ssh", name) for name in _SSH_OPTIONS},
            "become_password": option("become", "sudo", "become_pass") or self._become_password,
        }

    def _render(self, templar: Any, host: Any, name: str, value: object) -> object:
        try:
            return templar.template(value)
        except AnsibleError as error:
            self.mistakes.append([f"{name}: {describe(error)}", host.name])
            return None


def _variables(kind: str, plugin: str, option: str) -> list[str]:
    definition = constants.config.get_configuration_definitions(kind, plugin)[option]
    return [entry["name"] for entry in definition.get("vars", ())]


def _become_password_of_the_run() -> str | None:
    if constants.DEFAULT_BECOME_ASK_PASS:
        return str(CLI._get_secret("BECOME password: "))
    file = constants.BECOME_PASSWORD_FILE
    return str(CLI.get_password_from_file(file)) if file else None
