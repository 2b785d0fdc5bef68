"""From pyinfra's inventory and connections to clusters of nodes."""

import getpass
import os
import socket
import sys
from collections.abc import Callable, Sequence
from functools import partial

from pydantic import SecretStr
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host
from pyinfra.api.state import State

from sparkfleet.release import console
from sparkfleet.release.agent import Node, each
from sparkfleet.release.channel import Channel, Unreachable
from sparkfleet.release.plan import Cluster
from sparkfleet.site.fleet import load_fleet

GROUP = "sparks"


def connect(state: State) -> list[Cluster]:
    """The clusters that have a host within --limit. Without a group `sparks`, every host counts."""
    hosts = {host.name: host for host in state.inventory.groups.get(GROUP) or state.inventory}
    clusters = []
    for spec in load_fleet({name: host.data.dict() for name, host in hosts.items()}):
        cluster = Cluster(spec.name, spec.stack, spec.members, [])
        for rank, (name, settings) in enumerate(spec.members.items()):
            for _, value in settings:
                if isinstance(value, SecretStr):
                    console.hide(value.get_secret_value())
            if hosts[name] in state.failed_hosts:
                cluster.unreachable[name] = f"{name}: no SSH connection, for the reason given above."
            elif hosts[name] in state.active_hosts:
                cluster.nodes.append(Node(name, rank, settings, partial(_channel, state, hosts[name])))
        clusters.append(cluster)
    each([(cluster, node) for cluster in clusters for node in cluster.nodes], lambda pair: _open(*pair))
    return [cluster for cluster in clusters if cluster.nodes or cluster.unreachable]


def lock(clusters: Sequence[Cluster]) -> None:
    """Heads first and in order, so that of two deploys started together one goes on."""
    scripts = " ".join(word for word in sys.argv[1:] if word.endswith(".py"))
    holder = f"{getpass.getuser()}@{socket.gethostname()} (pid {os.getpid()}, pyinfra {scripts})"
    for node in (cluster.nodes[0] for cluster in clusters if cluster.nodes):
        node.lock(holder)
    each([node for cluster in clusters for node in cluster.nodes[1:]], lambda node: node.lock(holder))


def _open(cluster: Cluster, node: Node) -> None:
    try:
        node.open()
    except Unreachable as error:
        cluster.nodes.remove(node)
        cluster.unreachable[node.name] = str(error)


def _channel(state: State, host: Host, progress: Callable[[str], None], anew: bool) -> Channel:
    if anew:
        try:
            host.disconnect()
            host.connect(show_errors=False, raise_exceptions=True)
        except (PyinfraError, OSError, EOFError) as error:
            raise Unreachable(str(error)) from None
    client = getattr(host.connector, "client", None)
    if not (client and (transport := client.get_transport())):
        raise Unreachable("not an SSH host. List it by name or address, even if it is this machine.")
    password = (
        host.data.get("become_password") or host.data.get("_sudo_password") or state.config.SUDO_PASSWORD
    )
    if isinstance(password, SecretStr):
        password = password.get_secret_value()
    console.hide(password or "")
    return Channel(transport, password or None, progress)
