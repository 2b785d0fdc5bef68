"""The status, as text."""

from collections.abc import Iterator, Sequence

import click

from sparkfleet.cluster.described import shortened
from sparkfleet.status import history
from sparkfleet.status.findings import COLUMNS, ClusterStatus, Launched, NodeStatus
from sparkfleet_runtime.node.process import tail
from sparkfleet_runtime.wording import grouped


def render(clusters: Sequence[ClusterStatus], why_unchecked: str) -> Iterator[str]:
    nodes = [node for cluster in clusters for node in cluster.nodes]
    rows = [["node", *COLUMNS], *([node.name, *(_cell(node, name) for name in COLUMNS)] for node in nodes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            click.style(text.ljust(width), fg="red" if text.endswith(" !") else None)
            for text, width in zip(row, widths, strict=True)
        )
        yield "  ".join(cells)
    if any(node.marked for node in nodes):
        yield "! is unwell, or differs from the stack or from the other nodes"
    yield from _details(nodes)
    for cluster in clusters:
        yield from _summary(cluster, why_unchecked)


def _cell(node: NodeStatus, column: str) -> str:
    return node.names.get(column, node.values[column]) + " !" * (column in node.marked)


def _details(nodes: Sequence[NodeStatus]) -> Iterator[str]:
    shared = grouped((node.name, entry) for node in nodes for entry in node.details.items())
    for (column, detail), names in shared.items():
        yield f"{column} on {', '.join(names)}: {detail}"


def _launch(launch: Launched) -> str:
    """With the ids, which name its folders on the nodes."""
    versions = ", ".join(f"{name} {pin}" for name, pin in launch.versions.items()) or "versions unknown"
    model = launch.model_source or launch.model
    return shortened(f"{versions} (release {launch.release}); {model} (artifact {launch.artifact})")


def _summary(cluster: ClusterStatus, why_unchecked: str) -> Iterator[str]:
    endpoint, speed = cluster.endpoint, ""
    if endpoint.first_token_seconds is not None:
        rate = f", then {endpoint.tokens_per_second:.1f} tokens/s" if endpoint.tokens_per_second else ""
        speed = f" First token after {endpoint.first_token_seconds:.2f} s{rate}."
    yield f"\n{cluster.name}'s endpoint: {endpoint.message}{speed}"
    if cluster.launch:
        yield f"{cluster.name}'s launch: {_launch(cluster.launch)}"
    if cluster.profile:
        yield f"{cluster.name}'s profile: {cluster.profile}"
    yield from history.lines(cluster.name, cluster.history)
    if cluster.last_switch:
        yield cluster.last_switch
    if not cluster.drift_checked:
        yield f"{why_unchecked}, so the nodes were not compared with the inventory."
    for title, lines in (("Problems:", cluster.problems), ("deploys/serve.py would:", cluster.drift)):
        if lines:
            yield "\n  ".join([title, *lines])
    for node in cluster.nodes:
        if log := "\n".join(node.log):
            yield f"{node.name}'s log:{tail(log, 30)}"
    if any(node.log for node in cluster.nodes):
        yield "For its first cause: deploys/logs.py --data sparkfleet_logs_failure=true"
