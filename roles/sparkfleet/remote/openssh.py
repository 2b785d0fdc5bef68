"""`ssh` commands that lead to a node."""

from pyinfra.context import ctx_state

from sparkfleet.remote.node import Node
from sparkfleet.ssh.connector import OpenSSHConnector


def ssh_command(node: Node) -> list[str]:
    """Over the deploy's own login. It ends with the host, and is empty if the node is this machine."""
    connector = _connector(node)
    if not connector:
        return []
    return [*connector.master.client(), "-T", "node"]


def tunnel_command(node: Node, forward: str) -> list[str]:
    """For a person to run, with a login of its own. It is empty if the node is this machine."""
    connector = _connector(node)
    if not connector:
        return []
    target = connector.target
    return ["ssh", "-N", "-L", forward, *target.arguments, target.host]


def _connector(node: Node) -> OpenSSHConnector | None:
    connector = ctx_state.get().inventory.get_host(node.name).connector
    return connector if isinstance(connector, OpenSSHConnector) else None
