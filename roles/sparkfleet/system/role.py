from collections.abc import Iterator
from contextlib import suppress

import sparkfleet
from sparkfleet.cluster.downloads import AptPackages
from sparkfleet.release.plan import Change, Cost, Item, Problem, Run, role
from sparkfleet.remote.bundle import bundle, bundle_digest
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.system import sbsa
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.layout import USER
from sparkfleet_runtime.node.system import apt
from sparkfleet_runtime.node.system import base as node_base
from sparkfleet_runtime.node.version import recorded_versions

PACKAGES = ("iproute2", "nftables", "rsync")


@role("System")
def base(run: Run) -> Iterator[Item]:
    # This comes first, since a reset in the middle of an install would leave apt broken.
    for items in each(run.nodes, lambda node: list(sbsa.plan(node))):
        yield from items

    clusters = {node: cluster for cluster in run.clusters for node in cluster.nodes}
    wanted = {node: [*PACKAGES, *cluster.stack.packages] for node, cluster in clusters.items()}
    surveys = each(wanted, lambda node: node.call(node_base.survey, wanted[node]))
    digest = bundle_digest()
    for node, survey in zip(wanted, surveys, strict=True):
        for fault in survey["faults"]:
            yield Problem(node, None, fault)
        if packages := survey["missing_packages"]:
            install = node.action(apt.install, packages)
            yield Change([node], f"install {', '.join(packages)}", install, cost=Cost(download_bytes=None))
            yield AptPackages(clusters[node], node, packages)
        if not survey["prepared"]:
            summary = f"set up the user {USER} and its folders in {node.layout.root}"
            yield Change([node], summary, node.action(node_base.prepare))
        if survey["agent"] != digest:
            yield Change([node], _agent_summary(node, survey), node.action(node_base.install_agent, bundle()))


def _agent_summary(node: Node, survey: node_base.SetupStatus) -> str:
    new = sparkfleet.__version__
    if not survey["agent"]:
        return f"install the agent of sparkfleet {new}, as {node.layout.agent}"
    old = None
    with suppress(SparkfleetError):  # The run has said so already if it cannot read that record.
        old = next(iter(node.call(recorded_versions)), None)
    if old == new:
        return f"replace {node.layout.agent}, which is not this install's"
    return f"update the agent from {f'sparkfleet {old}' if old else 'an earlier sparkfleet'} to {new}"
