"""The hosts of the group `sparks`, each with the variables that concern us, decrypted and rendered."""

from collections.abc import Iterable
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
_MAX_HOSTS = 1024
_MAX_VALUES = 10_000


def read(sources: list[str]) -> dict[str, Any]:
    """`mistakes` are lists of a message and its hosts. `hosts` is None if any value is missing."""
    try:
        init_plugin_loader()
        parsed = Sources(sources)
        group = _sparks(parsed.inventory, sources)
        reader = _Reader(parsed.loader, parsed.inventory)
        hosts = [reader.host(host) for host in group.get_hosts()]
    except InputError as error:
        return {"hosts": None, "mistakes": [[str(error)]]}
    except AnsibleError as error:
        return {"hosts": None, "mistakes": [[describe(error)]]}
    slips = [[message] for message in parsed.slips(group)]
    return {"hosts": None if reader.mistakes else hosts, "mistakes": slips + reader.mistakes}


def _sparks(inventory: Any, sources: list[str]) -> Any:
    count = len(inventory.groups[GROUP].get_hosts()) if GROUP in inventory.groups else 0
    if count > _MAX_HOSTS:
        raise InputError(f"The group {GROUP} has {count} hosts, over {_MAX_HOSTS}. Check its host ranges.")
    if count:
        return inventory.groups[GROUP]
    others = [name for name in inventory.groups if name not in ("all", "ungrouped", GROUP)]
    if near := [name for name in others if closest(name, [GROUP], cutoff=0.8)]:
        remedy = f"Did you mean {GROUP} where it says {near[0]}?"
    else:
        remedy = "List the hosts in it" + (f", or make one of {some(others)} its child." if others else ".")
    raise InputError(f"{', '.join(sources)}: no host is in the group {GROUP}. {remedy}")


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
        values = _Values(host.name, self._loader, self._manager.get_vars(host=host), self.mistakes)
        connection = values.rendered(["ansible_connection"]).get("ansible_connection") or "ssh"
        if str(connection).rpartition(".")[2] not in ("ssh", "smart", "paramiko", "paramiko_ssh"):
            self.mistakes.append([f"ansible_connection is {connection}. Deploys need ssh.", host.name])
        if host.name.startswith("@"):
            self.mistakes.append(
                ["pyinfra takes a name with @ in front for a connector. Rename it.", host.name]
            )
        names = [name for name in values.raw if isinstance(name, str)]
        password = values.option("become", "sudo", "become_pass") or self._become_password
        return {
            "name": host.name,
            "groups": [group.name for group in host.get_groups()],
            "variables": dict.fromkeys(names) | values.rendered(n for n in names if n.startswith(PREFIX)),
            "ssh": {name: values.option("connection", "ssh", name) for name in _SSH_OPTIONS},
            "become_password": password and str(password),
        }


class _Values:
    """One host's variables. Only those asked for are rendered, so that others' may be undefined."""

    def __init__(self, host: str, loader: Any, raw: dict[str, Any], mistakes: list[list[str]]) -> None:
        self.raw = raw
        self._host, self._mistakes = host, mistakes
        self._templar = Templar(loader=loader, variables=raw)

    def rendered(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self._render(name) for name in names if name in self.raw}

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
            self._mistakes.append([f"{[name, *variables][-1]}: expected {expected}.", self._host])
            return None

    def _render(self, name: str) -> object:
        if _is_huge(self.raw[name]):
            self._mistakes.append(
                [f"{name}: holds over {_MAX_VALUES} values. Check its aliases.", self._host]
            )
            return None
        try:
            return self._templar.template(self.raw[name])
        except AnsibleError as error:
            self._mistakes.append([f"{name}: {describe(error)}", self._host])
            return None


def _is_huge(value: object) -> bool:
    found = [value]
    for item in found:
        if isinstance(item, dict | list):
            found.extend(item.values() if isinstance(item, dict) else item)
        if len(found) > _MAX_VALUES:
            return True
    return False


def _become_password_of_the_run() -> str | None:
    if constants.DEFAULT_BECOME_ASK_PASS:
        return str(CLI._get_secret("BECOME password: "))
    file = constants.BECOME_PASSWORD_FILE
    return str(CLI.get_password_from_file(file)) if file else None
