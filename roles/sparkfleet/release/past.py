"""What a run takes over from earlier ones: the ranks, the root, and the secrets of launches on record."""

from collections.abc import Mapping
from pathlib import Path

from sparkfleet import console
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.remote.node import Node
from sparkfleet.site import secrets
from sparkfleet.site.fleet import ClusterSpec
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.serving.past import Past


def hide_secrets(cluster: Cluster, past: Past) -> None:
    """A record does not say where a value came from. One that is not given now may have been in the vault."""
    given: set[str] = set()
    if cluster.is_whole:
        given.update(cluster.stack.engine.env.values())
        for settings in cluster.members.values():
            given.update(settings.engine_env.values())
    for arguments, variables in zip(past["args"], past["env"], strict=True):
        secrets.hide_in_launch(arguments, variables)
        for value in variables.values():
            if value not in given and not is_harmless(value):
                secrets.hide(value)


def is_harmless(value: str) -> bool:
    return masking.is_amount(value) and len(value) < masking.SHORTEST


def take_root(node: Node, past: Past) -> None:
    if past["root"]:
        node.settings = node.settings.model_copy(update={"root": Path(past["root"])})


def ranked_as_deployed(listed: ClusterSpec, mentioned: ClusterSpec, pasts: Mapping[str, Past]) -> ClusterSpec:
    """Earlier versions ranked a plain inventory's hosts by their first mention.

    A cluster that was deployed so stays so, since another rank 0 would move its endpoint.
    """
    ranks = {name: past["rank"] for name, past in pasts.items() if past["rank"] is not None}

    def fits(spec: ClusterSpec) -> bool:
        return all(spec.members[name].rank == rank for name, rank in ranks.items())

    if fits(listed) or not fits(mentioned):
        return listed
    console.warn(
        f"{listed.name} keeps the ranks that it was deployed with: {', '.join(mentioned.members)}. "
        "List sparks in that order, or choose others with sparkfleet_rank."
    )
    return mentioned
