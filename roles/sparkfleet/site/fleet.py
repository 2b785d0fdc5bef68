"""Hosts and their data, as clusters with validated settings."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from sparkfleet.site import engine_rules, profiles, secrets
from sparkfleet.site.access import OPTIONAL_SECRETS
from sparkfleet.site.host_settings import read_settings, read_values, usable_settings
from sparkfleet.site.mistakes import Mistakes
from sparkfleet.site.options import pyinfra_options
from sparkfleet.site.profiles import Profile, blame, layering
from sparkfleet.site.project import lab_stacks, stack_path
from sparkfleet.site.purpose import Purpose
from sparkfleet.site.settings import PREFIX, Settings
from sparkfleet.site.settings.fields import PER_HOST
from sparkfleet.site.stack import Stack, load_stack
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.state import NO_PROFILE
from sparkfleet_runtime.wording import some

MOST_HOSTS = 8
# Keys of a host's data, where the inventory was read for a run that can do without a part of it.
PASSED_OVER = "passed_over"  # the mistakes that would stop a deploy
UNREAD = "unread_settings"  # the settings whose values are unknown for that reason

HostData = Mapping[str, Mapping[str, Any]]  # by host name

PROFILE = f"{PREFIX}profile"

_KEY = "api_key"
# Stands for the API key while the other settings are judged. It is too short to be masked.
_NO_KEY = SecretStr("-")


@dataclass(frozen=True)
class ClusterSpec:
    name: str
    stack: Stack
    members: dict[str, Settings]  # by host name, in rank order
    # The settings that may not be what the operator means. If `stack` is one, the stack is empty.
    unknown: frozenset[str] = frozenset()
    profile: Profile | None = None  # that is laid over the members' settings


def load_fleet(hosts: HostData, purpose: Purpose = Purpose.DEPLOY) -> list[ClusterSpec]:
    """The clusters, in the inventory's order. Raises `InputError` with every mistake that matters."""
    if purpose is Purpose.DEPLOY:
        return _with_profiles(hosts, needs_key=True)
    if any(set(data.get(UNREAD, ())) - OPTIONAL_SECRETS for data in hosts.values()):
        return _bare_fleet(hosts)
    try:
        return _with_profiles(hosts, needs_key=False)
    except InputError:
        if purpose is Purpose.STOP:
            return _bare_fleet(hosts)
        raise


def _with_profiles(hosts: HostData, needs_key: bool) -> list[ClusterSpec]:
    """A run reads the inventory before any node can say which profile it remembers.

    So --data may not select a profile without which the next run would be refused.
    """
    selected = _selected_profiles(hosts, needs_key)
    judge = partial(_mistakes, hosts, needs_key=needs_key)
    try:
        specs = _whole_fleet(_layered(hosts, selected), needs_key)
    except InputError as error:
        lines = str(error).splitlines()
        is_left_to_the_nodes = not any(map(selected_profile, hosts.values()))
        if selected:
            lines = blame.attributed(lines, selected, judge)
        elif is_left_to_the_nodes and (profile := blame.mending_profile(_by_cluster(hosts), judge)):
            lines.append(blame.must_stand_alone(profile))
        raise InputError("\n".join(lines)) from None
    is_by_hand = any(PROFILE in layering.overrides(data) for data in hosts.values())
    if selected and needs_key and is_by_hand and (alone := judge({})):
        raise InputError("\n".join([*alone, blame.must_stand_alone(next(iter(selected.values())))]))
    return [replace(spec, profile=selected.get(spec.name)) for spec in specs]


def _selected_profiles(hosts: HostData, needs_key: bool) -> dict[str, Profile]:
    """By cluster. If one cannot be read, the inventory's own mistakes are reported with that."""
    mistakes = Mistakes()
    selected = {}
    for cluster, members in _by_cluster(hosts).items():
        names = {selected_profile(hosts[host]) for host in members}
        name = names.pop()
        # Hosts that differ in it are reported as with any other setting.
        if names or name is None or name == NO_PROFILE:
            continue
        try:
            selected[cluster] = profiles.read_profile(name, profiles.lab_of_run())
        except InputError as error:
            mistakes.add(str(error))
            for line in _mistakes(hosts, {}, needs_key):
                mistakes.add(line)
    mistakes.raise_any()
    return selected


def selected_profile(data: Mapping[str, object]) -> str | None:
    """A name, or `none`. None leaves the choice to the cluster."""
    settings, _ = read_values({PROFILE: data.get(PROFILE)})
    return settings.profile if settings else None


def _layered(hosts: HostData, selected: Mapping[str, Profile]) -> HostData:
    layered = dict(hosts)
    for host, data in hosts.items():
        if profile := selected.get(_cluster_name(data)):
            layered[host] = layering.layered(data, profile)
    return layered


def _mistakes(hosts: HostData, selected: Mapping[str, Profile], needs_key: bool) -> list[str]:
    try:
        _whole_fleet(_layered(hosts, selected), needs_key)
    except InputError as error:
        return str(error).splitlines()
    return []


def _whole_fleet(hosts: HostData, needs_key: bool) -> list[ClusterSpec]:
    mistakes = Mistakes()
    clusters: dict[str, dict[str, Settings]] = {name: {} for name in _by_cluster(hosts)}
    for host, data in hosts.items():
        settings, messages = read_settings(data, default_key=None if needs_key else _NO_KEY)
        if needs_key:
            messages = [*data.get(PASSED_OVER, ()), *messages]
        for message in messages:
            mistakes.add(message, host)
        if settings:
            clusters[_cluster_name(data)][host] = settings
    _check_sizes(hosts, mistakes)
    for name, members in clusters.items():
        size = len(_by_cluster(hosts)[name])
        for message in (*_ranks(members, size), *_disagreements(members)):
            mistakes.add(f"cluster {name}: {message}")
    stacks = _stacks({s.stack for members in clusters.values() for s in members.values()}, mistakes)
    for members in clusters.values():
        for host, settings in members.items():
            if stack := stacks.get(settings.stack):
                members[host], messages = engine_rules.settle(stack, settings)
                for message in (*messages, *_secrets_in_flags(stack, settings)):
                    mistakes.add(message, host)
    mistakes.raise_any()
    return [_spec(name, members, stacks, hosts) for name, members in clusters.items()]


def _spec(name: str, members: dict[str, Settings], stacks: dict[str, Stack], hosts: HostData) -> ClusterSpec:
    first = next(iter(members.values()))
    unread = OPTIONAL_SECRETS.intersection(name for host in members for name in hosts[host].get(UNREAD, ()))
    if first.api_key is not _NO_KEY:
        return ClusterSpec(name, stacks[first.stack], _ranked(members), unread)
    keyless = {host: settings.model_copy(update={_KEY: None}) for host, settings in members.items()}
    return ClusterSpec(name, stacks[first.stack], _ranked(keyless), unread | {_KEY})


def _bare_fleet(hosts: HostData) -> list[ClusterSpec]:
    """Hosts of two clusters must not be taken for one, whose nodes all get the same record."""
    mistakes = Mistakes()
    _check_sizes(hosts, mistakes)
    mistakes.raise_any()
    specs = []
    for name, names in _by_cluster(hosts).items():
        members = {host: usable_settings(hosts[host]) for host in names}
        if any(_ranks(members, len(members))):
            members = {host: s.model_copy(update={"rank": None}) for host, s in members.items()}
        stack = Stack.model_construct(path=Path(members[names[0]].stack))
        specs.append(ClusterSpec(name, stack, _ranked(members), frozenset(Settings.model_fields)))
    return specs


def _by_cluster(hosts: HostData) -> dict[str, list[str]]:
    clusters: dict[str, list[str]] = {}
    for host, data in hosts.items():
        clusters.setdefault(_cluster_name(data), []).append(host)
    return clusters


def _cluster_name(data: Mapping[str, object]) -> str:
    """As it is written, since a host with a mistake in another setting still counts in its cluster."""
    name = data.get(f"{PREFIX}cluster")
    if isinstance(name, SecretStr):
        name = name.get_secret_value()
    text = "" if name is None else str(name).strip()
    return text[:63] or Settings.model_fields["cluster"].default


def _check_sizes(hosts: HostData, mistakes: Mistakes) -> None:
    if not hosts:
        mistakes.add("The inventory has no hosts. List them in the group sparks.")
    for name, members in _by_cluster(hosts).items():
        if len(members) > MOST_HOSTS:
            found = f"a cluster is at most {MOST_HOSTS} hosts, and this has {len(members)} ({some(members)})"
            mistakes.add(f"cluster {name}: {found}. Give some of them another {PREFIX}cluster.")


def _ranks(members: dict[str, Settings], size: int) -> Iterator[str]:
    claims: dict[int, list[str]] = {}
    for host, settings in members.items():
        if settings.rank is not None:
            claims.setdefault(settings.rank, []).append(host)
    for rank, hosts in claims.items():
        if rank >= size:
            yield f"{PREFIX}rank is {rank} on {some(hosts)}. Ranks run from 0 to {size - 1}."
        elif len(hosts) > 1:
            yield f"{PREFIX}rank is {rank} on {some(hosts)}. Give each host its own, or none."


def _disagreements(members: dict[str, Settings]) -> Iterator[str]:
    for name, field in Settings.model_fields.items():
        if PER_HOST in field.metadata:
            continue
        values = {host: getattr(settings, name) for host, settings in members.items()}
        usual = max(values.values(), key=list(values.values()).count, default=None)
        if odd := [host for host, value in values.items() if value != usual]:
            yield f"{PREFIX}{name} on {some(odd)} differs from the other hosts'. Set it once, on the group."


def _stacks(names: set[str], mistakes: Mistakes) -> dict[str, Stack]:
    stacks = {}
    for name in sorted(names):
        try:
            stack = load_stack(stack_path(name, lab_folder()))
        except InputError as error:
            mistakes.add(str(error))
            continue
        secrets.hide_in_launch(stack.engine.args, stack.engine.env)
        stacks[name] = stack
    return stacks


def lab_folder() -> Path | None:
    """The inventory's own lab comes before the one that the run was started in."""
    if inventory := pyinfra_options().get("inventory"):
        folder = Path(inventory).parent
        if os.path.isfile(inventory) and lab_stacks(folder):
            return folder
    return None


def _secrets_in_flags(stack: Stack, settings: Settings) -> Iterator[str]:
    line = " ".join([*stack.engine.args, *settings.engine_args])
    named_keys = [(f"api_keys.{name}", key) for name, key in settings.api_keys.items()]
    for name, value in (*settings, *named_keys):
        if not isinstance(value, SecretStr) or len(value) < masking.SHORTEST:
            continue
        if re.search(rf"(?<![\w-]){re.escape(value.get_secret_value())}(?![\w-])", line):
            yield f"an engine flag holds {PREFIX}{name}, which would show in the process list. Take it out."


def _ranked(members: dict[str, Settings]) -> dict[str, Settings]:
    """Hosts without a rank take the free ones in order."""
    taken = {settings.rank for settings in members.values()}
    free = (rank for rank in range(len(members)) if rank not in taken)
    hosts = {next(free) if s.rank is None else s.rank: host for host, s in members.items()}
    return {host: members[host].model_copy(update={"rank": rank}) for rank, host in sorted(hosts.items())}
