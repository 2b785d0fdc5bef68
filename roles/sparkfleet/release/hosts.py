"""From pyinfra's inventory and connections to clusters of nodes."""

import getpass
import os
import socket
from collections.abc import Iterable, Sequence
from functools import partial

from pyinfra.api.state import State

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release import command_line, past
from sparkfleet.remote import login
from sparkfleet.remote.channel import Unreachable
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.site.ansible import GROUP
from sparkfleet.site.fleet import ClusterSpec, load_fleet
from sparkfleet.site.host_order import as_listed
from sparkfleet.site.purpose import Purpose
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving.past import Past, survey


class Fleet:
    """The hosts of one run. Without a group `sparks`, every host counts."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._hosts = {host.name: host for host in state.inventory.groups.get(GROUP) or state.inventory}
        self._listed = as_listed(state.inventory, list(self._hosts))
        # A second agent on a host would wait for the lock of the first.
        self._nodes: dict[str, Node] = {}
        self._unreachable: dict[str, str] = {}

    def clusters(self, purpose: Purpose) -> list[Cluster]:
        """Those that have a host within --limit."""
        specs = self._load(self._listed, purpose)
        by_mention = specs if self._listed == list(self._hosts) else self._load(self._hosts, purpose)
        mentioned = {spec.name: spec for spec in by_mention}
        clusters = each(specs, lambda spec: self._cluster(spec, mentioned[spec.name], purpose))
        return [cluster for cluster in clusters if cluster.nodes or cluster.unreachable]

    def _load(self, names: Iterable[str], purpose: Purpose) -> list[ClusterSpec]:
        return load_fleet({name: self._hosts[name].data.dict() for name in names}, purpose)

    def _cluster(self, listed: ClusterSpec, mentioned: ClusterSpec, purpose: Purpose) -> Cluster:
        surveys = each(listed.members, lambda name: self._reach(name, listed.members[name]))
        pasts = {name: found for name, found in zip(listed.members, surveys, strict=True) if found}
        spec = past.ranked_as_deployed(listed, mentioned, pasts)
        cluster = Cluster(spec.name, spec.stack, spec.members, [], unknown=spec.unknown)
        for rank, (name, settings) in enumerate(spec.members.items()):
            if name in self._unreachable:
                cluster.unreachable[name] = self._unreachable[name]
            if name not in pasts:
                continue
            node = self._nodes[name]
            node.rank, node.settings, node.layout = rank, settings, Layout(settings.root)
            past.hide_secrets(cluster, pasts[name])
            # What is to be stopped is what runs, whatever the inventory says by now.
            if purpose is Purpose.STOP or "root" in spec.unknown:
                past.take_root(node, pasts[name])
            cluster.nodes.append(node)
        return cluster

    def _reach(self, name: str, settings: Settings) -> Past | None:
        host = self._hosts[name]
        if host in self._state.failed_hosts:
            self._unreachable[name] = f"{name}: no SSH connection, for the reason given above."
        if name in self._unreachable or host not in self._state.active_hosts:
            return None
        try:
            if name not in self._nodes:
                node = Node(
                    name, settings.rank or 0, settings, partial(login.open_channel, self._state, host)
                )
                node.open()
                self._nodes[name] = node
            return self._nodes[name].call(survey)
        except Unreachable as error:
            self._unreachable[name] = str(error)
            return None


def lock(clusters: Sequence[Cluster]) -> None:
    """Heads first and in order, so that of two deploys started together one goes on."""
    scripts = " ".join(command_line.deploy_files())
    holder = f"{getpass.getuser()}@{socket.gethostname()} (pid {os.getpid()}, pyinfra {scripts})"
    for node in (cluster.nodes[0] for cluster in clusters if cluster.nodes):
        node.lock(holder)
    each([node for cluster in clusters for node in cluster.nodes[1:]], lambda node: node.lock(holder))
