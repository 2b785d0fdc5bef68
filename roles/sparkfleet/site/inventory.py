"""What an inventory file such as inventories/lab.py hands to pyinfra."""

import os
import shlex
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import click
from gevent.pool import Pool
from pyinfra import logger
from pyinfra_cli.util import parse_cli_arg

from sparkfleet.site import secrets
from sparkfleet.site.ansible import CLOSED_VAULT, GROUP, AnsibleHost, AnsibleInventory, read_inventory
from sparkfleet.site.fleet import PASSED_OVER, UNREAD, load_fleet
from sparkfleet.site.host_settings import Hidden, is_secret
from sparkfleet.site.inventory_sources import sources_of
from sparkfleet.site.mistakes import Mistakes
from sparkfleet.site.options import pyinfra_options
from sparkfleet.site.purpose import Purpose, purpose_of
from sparkfleet.site.settings import Settings
from sparkfleet.site.wording import PREFIX, closest
from sparkfleet.ssh import connector
from sparkfleet.ssh.target import program, target_of
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.wording import some

Groups = dict[str, list[Any]]  # Each member is a host's name, or its name and data.

# Ansible's implicit groups, and the names of the arguments to which pyinfra would mistake a group.
_NO_GROUPS = ("all", "ungrouped", "self", "names_data", "override_data")
_CONNECTIONS = ("local", "ssh", "smart", "paramiko", "paramiko_ssh")
# Ansible's default asks for a shared connection, which the connector has of its own.
_DEFAULT_SSH_ARGS = "-C -o ControlMaster=auto -o ControlPersist=60s"
_HOST_KEY_CHECKING = {"true": "yes", "false": "no"}
_LOOKUPS_AT_ONCE = 16


class _Machine(NamedTuple):
    """Equal for two names of one machine."""

    place: str
    proxy: str


def ansible_groups(inventory_file: str) -> Groups:
    """pyinfra groups from the Ansible inventory in the folder that is named like `inventory_file`, or from
    the one in ANSIBLE_INVENTORY. On a mistake, prints it and exits: pyinfra would add a traceback."""
    connector.install()
    options = pyinfra_options()
    try:
        pairs = (text.partition("=") for text in options.get("data") or ())
        overrides = {name: parse_cli_arg(value) for name, _, value in pairs}
        purpose = purpose_of(options.get("operations") or ())
        groups = load_groups(sources_of(Path(inventory_file)), overrides, purpose)
        groups.setdefault(Path(inventory_file).stem, [name for name, _ in groups[GROUP]])
        _check_selection(groups, options.get("limit") or (), options.get("exclude") or ())
    except SparkfleetError as error:
        lines = secrets.masked(str(error)).splitlines()
        click.echo("\n".join(f"error: {line}" for line in lines), err=True)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    return groups


def load_groups(
    sources: list[str], overrides: Mapping[str, object], purpose: Purpose = Purpose.DEPLOY
) -> Groups:
    """`sparks` with the hosts' data, then the hosts' other Ansible groups and their clusters."""
    inventory = read_inventory(sources)
    hosts = inventory.hosts
    mistakes = Mistakes()
    gaps = _gaps(inventory, purpose, mistakes)
    logins = _logins(hosts, mistakes)
    try:
        data = {host.name: {**host.variables, **gaps[host.name], **overrides} for host in hosts}
        clusters = load_fleet(data, purpose)
    except InputError as error:
        mistakes.add(str(error))
    mistakes.raise_any()
    groups: Groups = {GROUP: []}
    for host in hosts:
        groups[GROUP].append((host.name, logins[host.name] | _data(host) | gaps[host.name]))
        for group in set(host.groups) - {GROUP}:
            groups.setdefault(group, []).append(host.name)
    for cluster in clusters:
        groups.setdefault(cluster.name, list(cluster.members))
    return {name: members for name, members in groups.items() if name not in _NO_GROUPS}


def _gaps(inventory: AnsibleInventory, purpose: Purpose, mistakes: Mistakes) -> dict[str, dict[str, object]]:
    """Each host's data about what this run does without. Raises if it needs what could not be read."""
    closed = [*filter(None, [inventory.password_mistake]), *inventory.closed]
    if closed and purpose is Purpose.DEPLOY:
        # Other mistakes may only follow from the variables that are missing.
        raise InputError("\n".join(closed))
    for message in closed:
        logger.warning(f"Going on without the vault. {message}")
    if purpose is not Purpose.STOP:
        for slip in inventory.slips:
            mistakes.add(slip)

    gaps: dict[str, dict[str, object]] = {}
    is_usable = True
    for host in inventory.hosts:
        passed_over = [*closed, *inventory.slips] if purpose is not Purpose.DEPLOY else []
        unread = set(Settings.model_fields) if inventory.closed else set()
        for name, reason in host.unread.items():
            vault_is_closed = bool(inventory.closed) or CLOSED_VAULT in reason
            if not _can_do_without(name, purpose, vault_is_closed):
                mistakes.add(f"{name}: {reason}", host.name)
                is_usable = False
                continue
            passed_over.append(f"{name}: {reason}")
            if name.startswith(PREFIX):
                unread.add(name.removeprefix(PREFIX))
        for message in _login_mistakes(host):
            mistakes.add(message, host.name)
            is_usable = False
        gaps[host.name] = {PASSED_OVER: passed_over, UNREAD: sorted(unread)} if passed_over else {}
    if not is_usable:
        mistakes.raise_any()
    return gaps


def _can_do_without(variable: str, purpose: Purpose, vault_is_closed: bool) -> bool:
    if purpose is Purpose.DEPLOY:
        return False
    if not variable.startswith(PREFIX):
        # sudo and ssh say so if they want a password.
        return variable.endswith(("_pass", "_password"))
    return purpose is Purpose.STOP or vault_is_closed or variable == f"{PREFIX}api_key"


def _login_mistakes(host: AnsibleHost) -> Iterator[str]:
    if host.connection not in _CONNECTIONS:
        yield f"ansible_connection is {host.connection}. Deploys need ssh or local."
    if "PRIVATE KEY" in (host.ssh["private_key_file"] or ""):
        yield "ansible_ssh_private_key_file holds a key, and not the name of its file. Name the file."
    if host.name.startswith("@"):
        yield "pyinfra takes a name with @ in front for a connector. Rename it."


def _logins(hosts: list[AnsibleHost], mistakes: Mistakes) -> dict[str, dict[str, object]]:
    """For each host, the data that tells the connector how to reach it."""

    def attempt(host: AnsibleHost) -> tuple[dict[str, object], _Machine] | InputError:
        try:
            return _login(host)
        except InputError as error:
            return error

    logins = {}
    first: dict[_Machine, str] = {}
    program()  # A greenlet that found it missing would print a traceback.
    for host, found in zip(hosts, Pool(_LOOKUPS_AT_ONCE).map(attempt, hosts), strict=True):
        if isinstance(found, InputError):
            mistakes.add(str(found), host.name)
            continue
        logins[host.name], machine = found
        twin = first.setdefault(machine, host.name)
        if twin != host.name:
            remedy = "Check ansible_host and ansible_connection."
            mistakes.add(f"one machine is listed twice: {twin} is {machine.place} too. {remedy}", host.name)
    return logins


def _login(host: AnsibleHost) -> tuple[dict[str, object], _Machine]:
    if host.connection == "local":
        return {connector.LOCAL: True}, _Machine("this machine", proxy="")
    ansible = host.ssh
    # In Ansible's order, since the first value of an option counts.
    arguments = [] if ansible["ssh_args"] == _DEFAULT_SSH_ARGS else _words(ansible, "ssh_args")
    if not ansible["host_key_checking"]:
        arguments.append("-oStrictHostKeyChecking=no")
    account = []
    if ansible["port"]:
        account += ["-p", str(ansible["port"])]
    if ansible["remote_user"]:
        account += ["-l", str(ansible["remote_user"])]
    extra = [*_words(ansible, "ssh_common_args"), *_words(ansible, "ssh_extra_args")]
    options = target_of(ansible["host"], {"ssh_arguments": [*arguments, *account, *extra]}).resolve()

    checking = options["stricthostkeychecking"]
    data: dict[str, object] = {
        "ssh_hostname": ansible["host"],
        "ssh_port": int(options["port"]),
        "ssh_user": options["user"],
        "ssh_strict_host_key_checking": _HOST_KEY_CHECKING.get(checking, checking),
        "ssh_arguments": [*arguments, *extra],
    }
    if options["connecttimeout"] != "none":
        data["ssh_connect_timeout"] = int(options["connecttimeout"])
    if ansible["private_key_file"]:
        data["ssh_key"] = os.path.expanduser(ansible["private_key_file"])
    if ansible["password"]:
        # Not pyinfra's `ssh_password`, which must be plain text, and which `debug-inventory` shows.
        data["login_password"] = _password(str(ansible["password"]))
    proxy = options.get("proxyjump") or options.get("proxycommand", "")
    # A proxy command may tell machines apart by the alias or the user alone.
    proxy = proxy.replace("%n", ansible["host"]).replace("%r", options["user"])
    return data, _Machine(f"{options['hostname']} port {options['port']}", proxy)


def _words(ansible: Mapping[str, Any], option: str) -> list[str]:
    try:
        return shlex.split(ansible[option] or "")
    except ValueError:
        raise InputError(f"ansible_{option} has a quote that is not closed.") from None


def _password(text: str) -> Hidden:
    return Hidden(text.removeprefix("\ufeff").rstrip("\r\n"))


def _data(host: AnsibleHost) -> dict[str, object]:
    data: dict[str, object] = {}
    if host.become_password:
        # Not pyinfra's `_sudo_password`, which reaches the host on a command line.
        data["become_password"] = _password(host.become_password)
    for name, value in host.variables.items():
        if name.startswith(PREFIX) and value is not None:
            data[name] = _guarded(value, is_secret(name.removeprefix(PREFIX)))
    return data


def _guarded(value: object, always: bool) -> object:
    """Returns the value with its secrets in a form that neither `debug-inventory` nor a log shows."""
    if isinstance(value, dict):
        # These are environment variables, which often hold tokens.
        return {key: _guarded(item, always=True) for key, item in value.items()}
    if isinstance(value, list):
        return [_guarded(item, always) for item in value]
    if always or (isinstance(value, str) and secrets.holds_any(value)):
        return Hidden(str(value))
    return value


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
