"""Hosts and their data, as clusters of four with validated settings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sparkfleet.site.host_settings import read_settings
from sparkfleet.site.mistakes import Mistakes
from sparkfleet.site.project import stack_path
from sparkfleet.site.settings import PREFIX, Settings
from sparkfleet.site.settings.fields import PER_HOST
from sparkfleet.site.stack import Stack, load_stack
from sparkfleet.site.wording import some
from sparkfleet_runtime.errors import InputError

NODES = 4


@dataclass(frozen=True)
class ClusterSpec:
    name: str
    stack: Stack
    members: dict[str, Settings]  # by host name, in rank order


def load_fleet(hosts: Mapping[str, Mapping[str, object]]) -> list[ClusterSpec]:
    """The clusters, in the inventory's order. Raises `InputError` with every mistake."""
    mistakes = Mistakes()
    if not hosts:
        mistakes.add("The inventory has no hosts. List four in the group sparks.")
    clusters: dict[str, dict[str, Settings | None]] = {}
    for host, data in hosts.items():
        settings, messages = read_settings(data)
        for message in messages:
            mistakes.add(message, host)
        name = settings.cluster if settings else _cluster_as_written(data)
        clusters.setdefault(name, {})[host] = settings
    usable = {name: {host: s for host, s in members.items() if s} for name, members in clusters.items()}
    for name, members in usable.items():
        for message in (*_size(list(clusters[name])), *_ranks(members), *_disagreements(members)):
            mistakes.add(f"cluster {name}: {message}")
    stacks = _stacks({s.stack for members in usable.values() for s in members.values()}, mistakes)
    mistakes.raise_any()
    return [
        ClusterSpec(name, stacks[next(iter(members.values())).stack], _ranked(members))
        for name, members in usable.items()
    ]


def _cluster_as_written(data: Mapping[str, object]) -> str:
    return f"{data.get(f'{PREFIX}cluster') or Settings.model_fields['cluster'].default!s:.63}"


def _size(hosts: list[str]) -> Iterator[str]:
    if len(hosts) != NODES:
        more = f"Give each four their own {PREFIX}cluster."
        remedy = more if len(hosts) > NODES else f"Add {NODES - len(hosts)}, or check {PREFIX}cluster."
        yield f"a cluster is exactly four hosts, and this has {len(hosts)} ({some(hosts)}). {remedy}"


def _ranks(members: dict[str, Settings]) -> Iterator[str]:
    claims: dict[int, list[str]] = {}
    for host, settings in members.items():
        if settings.rank is not None:
            claims.setdefault(settings.rank, []).append(host)
    for rank, hosts in claims.items():
        if rank >= NODES:
            yield f"{PREFIX}rank is {rank} on {some(hosts)}. Ranks run from 0 to {NODES - 1}."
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
            stacks[name] = load_stack(stack_path(name))
        except InputError as error:
            mistakes.add(str(error))
    return stacks


def _ranked(members: dict[str, Settings]) -> dict[str, Settings]:
    """Hosts without a rank take the free ones in order."""
    taken = {settings.rank for settings in members.values()}
    free = (rank for rank in range(NODES) if rank not in taken)
    hosts = {next(free) if s.rank is None else s.rank: host for host, s in members.items()}
    return {host: members[host].model_copy(update={"rank": rank}) for rank, host in sorted(hosts.items())}
