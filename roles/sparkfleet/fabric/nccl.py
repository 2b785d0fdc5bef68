"""Whether the NCCL that the ranks will load can serve this fabric."""

from collections.abc import Iterator

from packaging.version import Version

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release.plan import Problem
from sparkfleet.remote.parallel import each
from sparkfleet.site.lock import read_lock
from sparkfleet_runtime.node.fabric import nccl


def problems(cluster: Cluster, ring: bool) -> Iterator[Problem]:
    if cluster.stack.device != "cuda":
        return
    if library := cluster.settings.nccl_library:
        needs = list(nccl.RING_NEEDS) if ring else []
        answers = each(cluster.nodes, lambda node: node.call(nccl.unknown, str(library), needs))
        for node, unknown in zip(cluster.nodes, answers, strict=True):
            if unknown is None:
                yield Problem(node, "nccl", f"there is no library {library}. Check sparkfleet_nccl_library.")
            elif unknown:
                found = f"{library} does not know {' and '.join(unknown)}, which a ring needs"
                yield Problem(node, "nccl", f"{found}. Build NCCL {nccl.RING_VERSION} or later.")
    elif ring:
        pins = [pin for name, pin in read_lock(cluster.stack).items() if name.startswith("nvidia-nccl-")]
        if not any(Version(pin.version) >= Version(nccl.RING_VERSION) for pin in pins):
            found = f"the stack {cluster.stack.name} locks {pins[0] if pins else 'none'}"
            remedy = "Lock a newer one, or name a build in sparkfleet_nccl_library."
            yield Problem(
                None, "nccl", f"a ring needs NCCL {nccl.RING_VERSION} or later, and {found}. {remedy}"
            )
