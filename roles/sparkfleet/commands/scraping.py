"""What Prometheus must know of an inventory's clusters."""

from ipaddress import ip_address

from sparkfleet.commands.lab import configuration, reading
from sparkfleet.commands.lab.reading import Reading
from sparkfleet.monitoring.planning import with_port
from sparkfleet.monitoring.prometheus import Scraped
from sparkfleet.site import access, certificates
from sparkfleet.site.fleet import ClusterSpec, load_fleet
from sparkfleet.site.purpose import Purpose
from sparkfleet.site.settings import PREFIX
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.masking import MASK

_NEEDED = [PREFIX + name for name in ("metrics_key", "metrics_host", "metrics_port", *access.TLS_SETTINGS)]


def clusters_of(inventory: str | None) -> tuple[list[Scraped], list[str]]:
    """Those that offer metrics, and a line for each that does not."""
    with reading.opened(configuration.inventory_file(inventory)) as read:
        configuration.require_readable(read)
        _require_open(read)
        clusters = []
        notes = []
        for spec in load_fleet(read.hosts, Purpose.REPORT):
            if scraped := _scraped(read, spec):
                clusters.append(scraped)
            else:
                notes.append(f"{spec.name} is left out, since it has no {PREFIX}metrics_key.")
    if not clusters:
        raise InputError(
            f"{read.place}: no cluster has a {PREFIX}metrics_key, so no node offers metrics. "
            "Make one with `openssl rand -hex 32`, and put it in the vault."
        )
    return clusters, notes


def _require_open(read: Reading) -> None:
    unread = [name for host in read.hosts for name in read.gaps.unread(host) if name in _NEEDED]
    if closed := [*unread, *(place.file for place in read.gaps.files)]:
        raise InputError(
            f"{closed[0]} cannot be read, and the metrics key is needed. To open the vault, set "
            "ANSIBLE_VAULT_PASSWORD_FILE, or ANSIBLE_ASK_VAULT_PASS=1."
        )


def _scraped(read: Reading, spec: ClusterSpec) -> Scraped | None:
    first = next(iter(spec.members.values()))
    if not first.metrics_key:
        return None
    targets = {}
    for host, settings in spec.members.items():
        targets[host] = with_port(_address(read, host, settings.metrics_host), settings.metrics_port)
    tls = certificates.read_pair(first) if access.wants_tls(first) else None
    return Scraped(spec.name, targets, first.metrics_key.get_secret_value(), tls)


def _address(read: Reading, host: str, listens_on: str) -> str:
    if not ip_address(listens_on).is_unspecified:
        return listens_on
    address = configuration.address_of(read, host)
    # One from the vault stays out of the file, so Prometheus has to look the host's name up.
    return address if address and address != MASK else host
