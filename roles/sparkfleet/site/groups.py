"""An Ansible inventory as pyinfra's groups, with all its mistakes found at once."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from pyinfra import logger

from sparkfleet.site import logins, secrets
from sparkfleet.site.access import OPTIONAL_SECRETS
from sparkfleet.site.ansible import CLOSED_VAULT, GROUP, AnsibleHost, AnsibleInventory
from sparkfleet.site.fleet import PASSED_OVER, UNREAD, ClusterSpec, load_fleet
from sparkfleet.site.host_settings import Hidden, is_secret
from sparkfleet.site.mistakes import Mistakes
from sparkfleet.site.purpose import Purpose
from sparkfleet.site.settings import Settings
from sparkfleet.site.wording import PREFIX
from sparkfleet_runtime.errors import InputError

# Ansible's implicit groups, and the names of the arguments to which pyinfra would mistake a group.
_NO_GROUPS = ("all", "ungrouped", "self", "names_data", "override_data")

# Within `unjudged`, the list that it has handed out.
_collectors: list[list[AnsibleInventory]] = []


def load_groups(
    inventory: AnsibleInventory, overrides: Mapping[str, object], purpose: Purpose
) -> dict[str, list[Any]]:
    """Returns `sparks` with the hosts' data, then the hosts' other Ansible groups and their clusters."""
    if _collectors:
        _collectors[-1].append(inventory)
        return _unjudged_groups(inventory, overrides)
    hosts = inventory.hosts
    mistakes = Mistakes()
    gaps = _gaps(inventory, purpose, mistakes)
    login_data = logins.login_data(hosts, mistakes)
    try:
        data = {host.name: {**host.variables, **gaps[host.name], **overrides} for host in hosts}
        clusters = load_fleet(data, purpose)
    except InputError as error:
        mistakes.add(str(error))
    mistakes.raise_any()
    return _groups(hosts, {host.name: login_data[host.name] | gaps[host.name] for host in hosts}, clusters)


@contextmanager
def unjudged() -> Iterator[list[AnsibleInventory]]:
    """Within it `load_groups` refuses nothing, and adds each inventory to the list, for the caller to judge.

    A command can so run an inventory file, which is any Python, and go on past its mistakes.
    """
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def judge_reading(inventory: AnsibleInventory) -> None:
    """Raises what a deploy refuses before it looks at the logins and the settings."""
    mistakes = Mistakes()
    _gaps(inventory, Purpose.DEPLOY, mistakes)
    mistakes.raise_any()


def _unjudged_groups(inventory: AnsibleInventory, overrides: Mapping[str, object]) -> dict[str, list[Any]]:
    clusters = []
    with suppress(InputError):
        data = {host.name: {**host.variables, **overrides} for host in inventory.hosts}
        clusters = load_fleet(data, Purpose.STOP)
    return _groups(inventory.hosts, {host.name: {} for host in inventory.hosts}, clusters)


def _groups(
    hosts: list[AnsibleHost], more_data: Mapping[str, Mapping[str, object]], clusters: list[ClusterSpec]
) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {GROUP: []}
    for host in hosts:
        groups[GROUP].append((host.name, {**_data(host), **more_data[host.name]}))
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
        for message in logins.mistakes_of(host):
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
    return purpose is Purpose.STOP or vault_is_closed or variable.removeprefix(PREFIX) in OPTIONAL_SECRETS


def _data(host: AnsibleHost) -> dict[str, object]:
    data: dict[str, object] = {}
    if host.become_password:
        # Not pyinfra's `_sudo_password`, which reaches the host on a command line.
        data["become_password"] = logins.hidden_password(host.become_password)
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
