"""What a plan's changes take in all, which is the last thing that it says."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from sparkfleet.release.plan import Change
from sparkfleet_runtime.wording import amount, some


@dataclass
class Total:
    """Bytes are summed over the hosts. Each list names the hosts that it concerns."""

    download_bytes: int = 0
    unknown_downloads: list[str] = field(default_factory=list)
    copy_bytes: int = 0
    build: list[str] = field(default_factory=list)
    start: list[str] = field(default_factory=list)
    restart: list[str] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)
    reboot: list[str] = field(default_factory=list)


def total(changes: Iterable[Change]) -> Total:
    found = Total()
    for change in changes:
        cost = change.cost
        hosts = [node.name for node in change.nodes]
        found.download_bytes += (cost.download_bytes or 0) * len(hosts)
        found.copy_bytes += cost.copy_bytes * len(hosts)
        for applies, listed in (
            (cost.download_bytes is None, found.unknown_downloads),
            (cost.build, found.build),
            (cost.start, found.start),
            (cost.restart, found.restart),
            (cost.stop, found.stop),
            (cost.reboot, found.reboot),
        ):
            if applies:
                listed.extend(host for host in hosts if host not in listed)
    return found


def sentence(found: Total) -> str:
    parts = list(_parts(found))
    text = "; ".join(parts) or "no download, copy, build, restart or reboot"
    if found.start or found.restart or found.stop or found.reboot:
        return f"Cost: {text}."
    return f"Cost: {text}. Whatever serves goes on serving."


def _parts(found: Total) -> Iterator[str]:
    if found.download_bytes and found.unknown_downloads:
        yield f"a download of {amount(found.download_bytes)}, and more of unknown size"
    elif found.download_bytes:
        yield f"a download of {amount(found.download_bytes)}"
    elif found.unknown_downloads:
        yield "a download of unknown size"
    if found.copy_bytes:
        yield f"a copy of {amount(found.copy_bytes)}"
    if found.build:
        yield f"a build on {_hosts(found.build)}"
    if found.stop:
        yield "a stop of serving"
    if found.restart:
        yield "a restart of serving"
    elif found.start:
        yield "a start of serving"
    if found.reboot:
        yield f"a reboot of {some(found.reboot)}"


def _hosts(hosts: Sequence[str]) -> str:
    return hosts[0] if len(hosts) == 1 else f"{len(hosts)} hosts"
