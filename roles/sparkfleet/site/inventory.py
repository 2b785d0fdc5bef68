"""What an inventory file such as inventories/lab.py hands to pyinfra."""

import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import click
from pydantic import SecretStr
from pyinfra import logger
from pyinfra_cli.util import parse_cli_arg

from sparkfleet.site import ssh
from sparkfleet.site.ansible import GROUP, AnsibleHost, read_hosts
from sparkfleet.site.fleet import load_fleet
from sparkfleet.site.host_settings import is_secret
from sparkfleet.site.mistakes import Mistakes
from sparkfleet.site.wording import PREFIX, closest, some
from sparkfleet_runtime.errors import InputError, SparkfleetError

Groups = dict[str, list[Any]]  # Each member is a host's name, or its name and data.

# Ansible's implicit groups, and the names of the arguments to which pyinfra would mistake a group.
_NO_GROUPS = ("all", "ungrouped", "self", "names_data", "override_data")


class Hidden(SecretStr):
    def to_json(self) -> str:
        """What `debug-inventory` prints."""
        return str(self)


def ansible_groups(inventory_file: str) -> Groups:
    """pyinfra groups from the Ansible inventory in ANSIBLE_INVENTORY, or else in the folder that is named
    like `inventory_file`. On a mistake, prints it and exits: pyinfra would add a traceback."""
    context = click.get_current_context(silent=True)
    arguments = context.params if context else {}
    try:
        pairs = (text.partition("=") for text in arguments.get("data", ()))
        overrides = {name: parse_cli_arg(value) for name, _, value in pairs}
        groups = load_groups(_sources(Path(inventory_file).with_suffix("")), overrides)
        groups.setdefault(Path(inventory_file).stem, [name for name, _ in groups[GROUP]])
        _check_selection(groups, arguments.get("limit", ()), arguments.get("exclude", ()))
    except SparkfleetError as error:
        click.echo("\n".join(f"error: {line}" for line in str(error).splitlines()), err=True)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    return groups


def load_groups(sources: list[str], overrides: Mapping[str, object]) -> Groups:
    """`sparks` with the hosts' data, then the hosts' other Ansible groups and their clusters."""
    mistakes = Mistakes()
    hosts = read_hosts(sources, mistakes)
    routes = dict(_routes(hosts, mistakes))
    try:
        clusters = load_fleet({host.name: {**host.variables, **overrides} for host in hosts})
    except InputError as error:
        mistakes.add(str(error))
    mistakes.raise_any()
    groups: Groups = {GROUP: [(host.name, _data(host, routes[host.name])) for host in hosts]}
    for host in hosts:
        for group in set(host.groups) - {GROUP}:
            groups.setdefault(group, []).append(host.name)
    for cluster in clusters:
        groups.setdefault(cluster.name, list(cluster.members))
    if with_password := [host.name for host in hosts if host.ssh["password"]]:
        logger.warning(f"{some(with_password)}: ansible_password is not used. Install a key: ssh-copy-id.")
    return {name: members for name, members in groups.items() if name not in _NO_GROUPS}


def _sources(default: Path) -> list[str]:
    named = [word.strip() for word in os.environ.get("ANSIBLE_INVENTORY", "").split(",") if word.strip()]
    sources = [os.path.expanduser(word) for word in named] or [str(default)]
    for source in sources:
        if not os.path.exists(source):
            remedy = "Check ANSIBLE_INVENTORY." if named else "Create it, or set ANSIBLE_INVENTORY."
            raise InputError(f"{source}: no such inventory. {remedy}")
    return sources


def _routes(hosts: list[AnsibleHost], mistakes: Mistakes) -> Iterator[tuple[str, ssh.Route]]:
    first: dict[tuple[str, ...], str] = {}
    for host in hosts:
        try:
            route = ssh.find_route(host.ssh)
        except InputError as error:
            mistakes.add(str(error), host.name)
            continue
        if (twin := first.setdefault(route.destination, host.name)) != host.name:
            where = f"{route.get('hostname')} port {route.get('port')}"
            mistakes.add(
                f"one machine is listed twice: {twin} is {where} too. Check ansible_host.", host.name
            )
        yield host.name, route


def _data(host: AnsibleHost, route: ssh.Route) -> dict[str, object]:
    data = ssh.host_data(route, host.ssh["private_key_file"])
    if host.become_password:
        # Not pyinfra's `_sudo_password`, which reaches the host on a command line.
        data["become_password"] = Hidden(host.become_password.rstrip("\r\n"))
    for name, value in host.variables.items():
        if name.startswith(PREFIX) and value is not None:
            data[name] = (
                _hidden(value) if is_secret(name.removeprefix(PREFIX)) or type(value) is dict else value
            )
    return data


def _hidden(value: Any) -> object:
    """Mappings are environment variables, which often hold tokens."""
    return {key: _hidden(item) for key, item in value.items()} if type(value) is dict else Hidden(str(value))


def _check_selection(groups: Groups, limit: tuple[str, ...], exclude: tuple[str, ...]) -> None:
    """With no host selected, pyinfra runs nothing and reports success."""
    hosts = [name for name, _ in groups[GROUP]]
    members = groups | {GROUP: hosts, "all": hosts}

    def matches(flag: str, pattern: str) -> list[str]:
        if found := members.get(pattern) or [host for host in hosts if fnmatch(host, pattern)]:
            return found
        meant = closest(pattern, [*hosts, *members])
        hint = f"Did you mean {meant}?" if meant else f"The hosts are {some(hosts)}."
        hint = f"Repeat {flag} for each name." if "," in pattern else hint
        raise InputError(f"{flag} {pattern} matches no host or group. {hint}")

    chosen = {host for pattern in limit or ["all"] for host in matches("--limit", pattern)}
    if not chosen - {host for pattern in exclude for host in matches("--exclude", pattern)}:
        raise InputError("--exclude leaves no host. Exclude fewer.")
