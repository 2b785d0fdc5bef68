"""Whether the NCCL that the ranks will load suits vLLM and this fabric."""

from collections.abc import Iterator
from dataclasses import dataclass

from packaging.version import Version

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release.plan import Problem
from sparkfleet.remote.parallel import each
from sparkfleet.site.lock import read_lock_if_any
from sparkfleet_runtime.node.fabric import nccl

_VARIABLE = "VLLM_NCCL_SO_PATH"


@dataclass(frozen=True)
class _Need:
    who: str
    version: str
    names: tuple[str, ...]  # which a library of that version holds


# With an older library, vLLM drops its own NCCL communicator and says nothing.
_VLLM = _Need("vLLM on several nodes", nccl.VLLM_VERSION, nccl.VLLM_NEEDS)
_RING = _Need("a ring", nccl.RING_VERSION, nccl.RING_NEEDS)


def problems(cluster: Cluster, ring: bool) -> Iterator[Problem]:
    if cluster.stack.device != "cuda":
        return
    # The newest comes first, so that one remedy meets all.
    needs = []
    if ring:
        needs.append(_RING)
    if len(cluster.members) > 1:
        needs.append(_VLLM)

    if library := cluster.settings.nccl_library:
        yield from _of_library(cluster, str(library), "sparkfleet_nccl_library", needs)
    elif needs:
        yield from _of_lock(cluster, needs[0])

    # A recipe's variable moves vLLM to another library, and leaves torch with the one above.
    variables = {**cluster.stack.engine.env, **cluster.settings.engine_env}
    if needs and variables.get(_VARIABLE, "").startswith("/"):
        yield from _of_library(cluster, variables[_VARIABLE], _VARIABLE, needs)


def _of_library(cluster: Cluster, library: str, setting: str, needs: list[_Need]) -> Iterator[Problem]:
    names = [name for need in needs for name in need.names]
    answers = each(cluster.nodes, lambda node: node.call(nccl.unknown, library, names))
    for node, unknown in zip(cluster.nodes, answers, strict=True):
        if unknown is None:
            yield Problem(node, "nccl", f"there is no library {library}. Check {setting}.")
            continue
        for need in needs:
            if lacking := [name for name in need.names if name in unknown]:
                found = f"{library} does not know {' and '.join(lacking)}, which {need.who} needs"
                remedy = f"Build NCCL {needs[0].version} or later, or leave out {setting} to use the stack's."
                yield Problem(node, "nccl", f"{found}. {remedy}")
                break


def _of_lock(cluster: Cluster, need: _Need) -> Iterator[Problem]:
    pins = [pin for name, pin in read_lock_if_any(cluster.stack).items() if name.startswith("nvidia-nccl-")]
    if any(Version(pin.version) >= Version(need.version) for pin in pins):
        return
    # A torch that brings or finds its own NCCL does not tell the version, which only a ring must be sure of.
    if pins or need is _RING:
        found = f"the stack {cluster.stack.name} locks {pins[0] if pins else 'none'}"
        remedy = "Lock a newer one, or name a build in sparkfleet_nccl_library."
        yield Problem(None, "nccl", f"{need.who} needs NCCL {need.version} or later, and {found}. {remedy}")
