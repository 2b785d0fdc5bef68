"""Putting back a release's files on a node, from wherever in the cluster they are still good."""

import secrets
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sparkfleet.release.plan import Change
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.builds import mending
from sparkfleet_runtime.node.builds.contents import Wanted
from sparkfleet_runtime.wording import some


def from_peers(node: Node, id: str, drift: Wanted, nodes: Sequence[Node]) -> Change | None:
    """None if no node has all the files. The node's own other releases come first."""
    peers = [peer for peer in nodes if peer is not node]
    for donor in [node, *peers]:
        if donor.call(mending.holds, drift):
            summary = f"restore what was edited in release {id}: {named(drift)}"
            return Change([node], summary, partial(_copy, donor, node, id, drift))
    return None


def named(drift: Wanted) -> str:
    paths = [path.rpartition("site-packages/")[2] for path in drift]
    return some(paths, most=3)


def _copy(donor: Node, node: Node, id: str, drift: Wanted) -> None:
    # One donor may serve several nodes at once.
    name = f"repair-{secrets.token_hex(4)}"
    packed = Path(donor.call(mending.pack, name, drift))
    if donor is not node:
        with tempfile.TemporaryDirectory(prefix="sparkfleet-") as scratch:
            copy = Path(scratch, packed.name)
            donor.get(packed, copy)
            donor.call(mending.discard, name)
            node.put(copy, mending.parcel(node.layout, name))
    node.call(mending.restore, id, name, drift)
