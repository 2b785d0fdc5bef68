"""Letting running requests finish, before a change of the ports cuts the ranks off."""

from collections.abc import Iterator
from functools import partial

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.fabric.topology import last_launch
from sparkfleet.release.draining import finish_requests
from sparkfleet.release.plan import Change, Cost, Run
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.serving import control
from sparkfleet_runtime.node.state import Deployment


def before_cutting_off(run: Run, cluster: Cluster, nodes: list[Node]) -> Iterator[Change]:
    if _serving_heads(run, nodes):
        summary = "let running requests finish, since configuring the ports cuts the ranks off"
        yield Change(cluster.nodes, summary, partial(_drain, run, nodes), cost=Cost(restart=True))


def _drain(run: Run, nodes: list[Node]) -> None:
    for head, deployment in _serving_heads(run, nodes).items():
        finish_requests(run, head, deployment)


def _serving_heads(run: Run, nodes: list[Node]) -> dict[Node, Deployment]:
    """Finds rank 0 of what these nodes serve. For a node that changes clusters, that is in its old one."""
    # A lone rank does not use the ports.
    if not any(len(last_launch(node)) > 1 for node in nodes):
        return {}
    surveys = each(run.nodes, lambda node: node.call(control.survey))
    by_node = dict(zip(run.nodes, surveys, strict=True))
    tokens = {by_node[node]["watch"]["token"] for node in nodes if by_node[node]["running"]}

    heads = {}
    for node, survey in by_node.items():
        watch = survey["watch"]
        is_serving_head = watch["rank"] == 0 and watch["phase"] == "serving"
        deployment = state.find(survey["state"], watch["token"])
        if is_serving_head and deployment and watch["token"] in tokens:
            heads[node] = deployment
    return heads
