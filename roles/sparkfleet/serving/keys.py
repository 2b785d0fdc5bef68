"""The API's keys. One comes before a switch and goes after it, so that an open port is never without one."""

from collections.abc import Iterator

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.plan import Change
from sparkfleet_runtime.node.serving import control


def before_switch(cluster: Cluster, seen: Observed) -> Iterator[Change]:
    if cluster.settings.api_key:
        yield from _changes(cluster, seen)


def after_switch(cluster: Cluster, seen: Observed) -> Iterator[Change]:
    if not cluster.settings.api_key:
        yield from _changes(cluster, seen)


def _changes(cluster: Cluster, seen: Observed) -> Iterator[Change]:
    if "api_key" in cluster.unknown:
        return
    key = cluster.settings.api_key.get_secret_value() if cluster.settings.api_key else None
    for node, survey in seen.surveys.items():
        if survey["key"] != (key and control.key_digest(key)):
            summary = "set the API key (****)" if key else "remove the API key"
            yield Change([node], summary, node.action(control.set_key, key))
