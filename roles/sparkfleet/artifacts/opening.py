"""From the value of a setting to the origin that it names."""

import os
import re

from sparkfleet.artifacts.hub import HubRevision
from sparkfleet.artifacts.origin import ControllerFolder, NodeFolder, Origin
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.site.settings.model import HUB
from sparkfleet_runtime.errors import InputError

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def open_origin(cluster: Cluster, setting: str, source: str, revision: str | None, update: bool) -> Origin:
    """`source` is the value of `setting`. `update` moves a model on the Hub to its newest commit."""
    settings = cluster.settings
    if source.startswith(HUB):
        return HubRevision(cluster, setting, source, revision, update)
    host, _, folder = source.partition(":")
    for node in cluster.nodes:
        if node.name == host and folder:
            return NodeFolder(folder, revision, node)
    if host in cluster.members and folder:
        raise InputError(f"{setting} is on {host}, which this run leaves out. Add it to --limit.")
    if "/" not in host and folder.startswith(("/", "~")):
        raise InputError(
            f"{setting} is on {host}, which is not in cluster {cluster.name}. "
            f"Name one of {', '.join(cluster.members)}. If {host} has left the cluster, name the copy on a "
            f"host that stays, as HOST:{settings.root}/artifacts/ID."
        )
    path = os.path.abspath(os.path.expanduser(source))
    if not os.path.isdir(path):
        raise InputError(
            f"{setting} names {path}: no such folder on this machine. {_advice(setting, source)}"
        )
    try:
        return ControllerFolder(path, revision, cluster.nodes[0])
    except OSError as error:
        raise InputError(f"{setting}: {error.filename} cannot be read ({error.strerror}).") from None


def _advice(setting: str, source: str) -> str:
    if _REPOSITORY.fullmatch(source):
        return (
            f"For a model on the Hub, write {HUB}{source}, and its commit in {setting}_revision if you like."
        )
    return f"Set it to the model's folder, to HOST:/path on one of the nodes, or to {HUB}ORG/NAME."
