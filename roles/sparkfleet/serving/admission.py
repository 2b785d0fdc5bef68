"""When keys and the certificate change.

Keys come before a switch, and the last one goes after it, so that an open port is never without one.
"""

from collections.abc import Iterator

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.observed import Observed
from sparkfleet.release.plan import Item, Note, Problem, Run, role
from sparkfleet.serving import certificate, keys, upkeep
from sparkfleet.site.access import keys_of, wants_tls
from sparkfleet_runtime.node.serving import api
from sparkfleet_runtime.node.state import Launch


def before_switch(cluster: Cluster, seen: Observed) -> Iterator[Item]:
    if keys_of(cluster.settings):
        yield from keys.changes(cluster, seen)
        yield from keys.older_release(cluster, seen, seen.active)
    yield from certificate.changes(cluster, seen)
    yield from _change_of_scheme(cluster, seen.state["current"], wants_tls(cluster.settings, cluster.unknown))


def after_switch(cluster: Cluster, seen: Observed) -> Iterator[Item]:
    if not keys_of(cluster.settings):
        yield from keys.changes(cluster, seen)


def while_stopped(cluster: Cluster, seen: Observed) -> Iterator[Item]:
    """Metrics are offered then too, and their port cannot speak TLS without the certificate."""
    if cluster.settings.metrics_key:
        yield from certificate.changes(cluster, seen)


def in_a_part(cluster: Cluster, seen: Observed) -> Iterator[Item]:
    """Some of the nodes can make no switch. But if rank 0 is among them, a withdrawn key need not wait."""
    if not (seen.head and seen.active):
        return
    if keys_of(cluster.settings):
        yield from keys.changes(cluster, seen)
    if seen.active.get("tls"):
        yield from certificate.changes(cluster, seen)


def before_rollback(cluster: Cluster, seen: Observed, launch: Launch) -> Iterator[Item]:
    """Keys are the inventory's, also then, so that no rollback brings a withdrawn one back."""
    if keys_of(cluster.settings):
        yield from keys.changes(cluster, seen)
        yield from keys.older_release(cluster, seen, launch)
    elif api.is_public(launch):
        yield _needs_key(cluster, launch)
    if launch.get("tls"):
        yield from certificate.for_rollback(cluster, seen, launch)
    yield from _change_of_scheme(cluster, seen.state["current"], launch.get("tls", False))


@role("Keys and certificate", needs_all=False, needs_profile=False)
def access(run: Run) -> Iterator[Item]:
    """Changes these alone. So it works while a worker is down, an upgrade is pending, or after a rollback."""
    for cluster in run.clusters:
        if cluster.nodes or cluster.unreachable:
            yield from _without_a_switch(cluster, Observed(cluster))


def _without_a_switch(cluster: Cluster, seen: Observed) -> Iterator[Item]:
    launches = [launch for launch in (seen.state["current"], seen.state["trial"]) if launch]
    if obstacle := _obstacle(cluster, seen, launches[0] if launches else None):
        yield Problem(None, None, obstacle)
        return
    if not keys_of(cluster.settings):
        yield from (_needs_key(cluster, launch) for launch in launches if api.is_public(launch))
    yield from keys.changes(cluster, seen)
    yield from keys.older_release(cluster, seen, launches[0])
    has_tls = any(launch.get("tls") for launch in launches)
    if has_tls:
        yield from certificate.changes(cluster, seen)
    if has_tls != wants_tls(cluster.settings):
        yield Note(f"TLS stays {'on' if has_tls else 'off'} for {cluster.name}. deploys/serve.py switches it")
    for name in cluster.unreachable:
        yield Note(f"{name} is left out. It takes no requests, and the next deploy brings it up to date")


def _obstacle(cluster: Cluster, seen: Observed, launch: Launch | None) -> str | None:
    if other := upkeep.other_root(seen):
        return f"{cluster.name} was deployed under {other['path']}. Set sparkfleet_root to that."
    if not launch and cluster.complete:
        return f"{cluster.name} has never served. Run deploys/serve.py first."
    if not (launch and seen.placement(launch)[launch["addresses"][0]]):
        reasons = " ".join(cluster.unreachable.values()) or "Check --limit and the inventory."
        return f"Rank 0 of {cluster.name} takes the requests, and was not reached. {reasons}"
    return None


def _needs_key(cluster: Cluster, launch: Launch) -> Problem:
    remedy = "Set sparkfleet_api_key, or sparkfleet_api_keys."
    return Problem(None, None, f"{cluster.name} would listen on {launch['api_host']}. {remedy}")


def _change_of_scheme(cluster: Cluster, current: Launch | None, tls: bool) -> Iterator[Note]:
    if not current or current.get("tls", False) == tls:
        return
    if tls:
        yield Note(f"{cluster.name} turns TLS on: its clients must change to https://")
    else:
        yield Note(
            f"{cluster.name} turns TLS off: its clients must change to http://, and send keys unencrypted"
        )
