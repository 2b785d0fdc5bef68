"""Repairs artifacts that the nodes already hold, from each other. It needs no source and no other role."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from sparkfleet.artifacts.origin import Origin
from sparkfleet.artifacts.routes import find_routes
from sparkfleet.artifacts.spread import Spread
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Network
from sparkfleet.release.plan import Change, Cost, Item, Problem, Run
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.artifacts import peers, staging, store
from sparkfleet_runtime.node.artifacts.manifest import RECORD, Files, identify, size_of
from sparkfleet_runtime.node.artifacts.pool import Receipt
from sparkfleet_runtime.node.layout import MARK
from sparkfleet_runtime.wording import some

_REMEDY = "Set sparkfleet_model to that model again, and run deploys/upgrade.py."


class _Held(Origin):
    def __init__(self, files: Files) -> None:
        self.files = files
        self.name = f"artifact {identify(files)}"

    def identify(self) -> str:
        return identify(self.files)

    def fetch(self, sizes: dict[str, int]) -> Receipt:
        raise SparkfleetError(f"{self.name} is inside the cluster: there is nothing to fetch.")


def mend(run: Run, cluster: Cluster, ids: Iterable[str], addresses: Sequence[str]) -> Iterator[Item]:
    """Changes that make these artifacts what their ids say. `addresses` are those of a stored launch."""
    for id in dict.fromkeys(ids):
        try:
            yield from _mend(run, cluster, id, addresses)
        except SparkfleetError as error:
            yield Problem(None, None, str(error))


def _mend(run: Run, cluster: Cluster, id: str, addresses: Sequence[str]) -> Iterator[Item]:
    nodes = cluster.nodes
    verdicts = dict(zip(nodes, each(nodes, lambda node: node.call(store.verify, id)), strict=True))
    if not any(verdicts.values()):
        return
    files = next(filter(None, each(nodes, lambda node: node.call(store.files_of, id))), None)
    if not files:
        raise SparkfleetError(f"artifact {id} is gone from every node. {_REMEDY}")

    lacking = {}
    for node, paths in verdicts.items():
        lacking[node] = set(files) if paths in ([MARK], [RECORD]) else set(paths)
    if lost := set(files).intersection(*lacking.values()):
        names = some(sorted(lost), most=3)
        raise SparkfleetError(f"no node has a good copy of {names} of artifact {id}. {_REMEDY}")

    origin = _Held(files)
    for node, wrong in lacking.items():
        if not wrong:
            continue
        # It refuses a folder that is not ours, and files that someone added, which no repair removes.
        node.call(staging.assess, files, [], False)
        summary = f"repair {some(sorted(wrong), most=3)} of artifact {id} from a peer"
        prepare = node.action(staging.prepare, files, sorted(wrong))
        size = sum(size_of(files, path) for path in wrong)
        yield Change([node], summary, prepare, disk_bytes=size, cost=Cost(copy_bytes=size))
    yield Change(nodes, f"verify and complete {id}", partial(_copy, run, cluster, origin, addresses))


def _copy(run: Run, cluster: Cluster, origin: Origin, addresses: Sequence[str]) -> None:
    # The inventory's order may have changed since the launch was stored, so each node finds its own.
    found = each(cluster.nodes, lambda node: node.call(peers.own_addresses, list(addresses)))
    rendezvous = {node.name: own[0] for node, own in zip(cluster.nodes, found, strict=True) if own}
    Spread(origin, cluster.nodes, find_routes(cluster.nodes, Network(cluster, rendezvous, {}))).run()
    run.say(f"    Artifact {origin.identify()} is repaired.")
