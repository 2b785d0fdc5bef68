from collections.abc import Iterator

from sparkfleet.release.agent import Node, each
from sparkfleet.release.plan import Item, Problem, Run, role
from sparkfleet_runtime.node import ports

GIB = 1 << 30


@role("Hosts")
def hosts(run: Run) -> Iterator[Item]:
    for cluster in run.clusters:
        for node in cluster.nodes:
            if (found := node.facts["machine"]) != cluster.stack.machine:
                wanted = f"the stack {cluster.stack.name} is for {cluster.stack.machine}"
                yield Problem(node, "architecture", f"is {found}, and {wanted}. Check sparkfleet_stack.")
    for problems in each(run.nodes, _taken_ports):
        yield from problems


@role("Capacity")
def capacity(run: Run) -> Iterator[Item]:
    """Goes after the roles that stage, whose needs it adds up."""
    for node in run.nodes:
        needed, free = sum(change.disk_bytes for change in run.changes(node)), node.facts["disk_free"]
        if needed > free:
            found = f"needs {needed / GIB:.1f} GiB under {node.layout.root} and has {free / GIB:.1f} free"
            yield Problem(node, "disk", f"{found}. Make room, or set sparkfleet_root.")


def _taken_ports(node: Node) -> list[Problem]:
    names = ["watch_port", *(["api_port", "master_port"] if node.rank == 0 else [])]
    settings = {getattr(node.settings, name): name for name in names}
    return [
        Problem(
            node, "port", f"port {port} is taken by {owner}. Stop it, or set sparkfleet_{settings[port]}."
        )
        for port, owner in node.call(ports.taken, list(settings))
    ]
