"""From pyinfra's inventory and connections to clusters of nodes."""

import os
from collections.abc import Iterable, Sequence
from copy import copy
from functools import partial

from pyinfra.api.state import State

from sparkfleet import console
from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release import brevity, command_line, past, remembered
from sparkfleet.release.plan import Role, Run
from sparkfleet.remote import login
from sparkfleet.remote.channel import Unreachable
from sparkfleet.remote.node import Node, Session
from sparkfleet.remote.parallel import each
from sparkfleet.site.ansible import GROUP
from sparkfleet.site.fleet import ClusterSpec, HostData, load_fleet
from sparkfleet.site.host_order import as_listed
from sparkfleet.site.profiles import OVERRIDES
from sparkfleet.site.purpose import Purpose
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.serving.past import Past, survey


class Fleet:
    """The hosts of one run. Without a group `sparks`, every host counts."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._hosts = {host.name: host for host in state.inventory.groups.get(GROUP) or state.inventory}
        self._listed = as_listed(state.inventory, list(self._hosts))
        self._sessions: dict[str, Session] = {}
        self._said: dict[str, str] = {}  # of each cluster's profile
        self._needs_profiles = True
        for name, host in self._hosts.items():
            self._sessions[name] = Session(partial(login.open_channel, state, host))

    def for_roles(self, roles: Sequence[Role]) -> "Fleet":
        """The same hosts and sessions, with no more demands on a remembered profile than these roles make."""
        fleet = copy(self)
        fleet._needs_profiles = any(role.needs_profile for role in roles)
        return fleet

    def clusters(self, purpose: Purpose) -> list[Cluster]:
        """Returns the clusters that have a host within --limit."""
        specs = self._load(self._listed, purpose)
        by_mention = specs if self._listed == list(self._hosts) else self._load(self._hosts, purpose)
        mentioned = {spec.name: spec for spec in by_mention}
        clusters = []
        news = []
        for cluster, line in each(specs, lambda spec: self._cluster(spec, mentioned[spec.name], purpose)):
            if not (cluster.nodes or cluster.unreachable):
                continue
            clusters.append(cluster)
            # A run may reach its clusters many times.
            if line and line != self._said.get(cluster.name) and purpose is not Purpose.STOP:
                self._said[cluster.name] = line
                news.append(line)
        if news:
            console.say("\n".join(["", *brevity.first(news, brevity.PROFILE_LINES)]))
        return clusters

    def has_failed_host(self) -> bool:
        return not self._state.failed_hosts.isdisjoint(self._hosts.values())

    def _load(self, names: Iterable[str], purpose: Purpose) -> list[ClusterSpec]:
        return load_fleet(self._data(names), purpose)

    def _data(self, names: Iterable[str]) -> HostData:
        overrides = {OVERRIDES: list(self._state.inventory.get_override_data())}
        return {name: self._hosts[name].data.dict() | overrides for name in names}

    def _cluster(self, listed: ClusterSpec, mentioned: ClusterSpec, purpose: Purpose) -> tuple[Cluster, str]:
        """Returns the cluster, and what to say of its profile."""
        nodes: dict[str, Node] = {}
        pasts: dict[str, Past] = {}
        reasons: dict[str, str] = {}

        def reach(name: str) -> None:
            node = Node(name, 0, listed.members[name], self._sessions[name])
            try:
                self._open(node)
                pasts[name] = node.call(survey)
                nodes[name] = node
            except Unreachable as error:
                reasons[name] = str(error)

        each([name for name in listed.members if self._state.is_host_in_limit(self._hosts[name])], reach)
        spec = past.ranked_as_deployed(listed, mentioned, pasts)
        data = self._data(spec.members)
        on_record = remembered.ask(spec, nodes, pasts, purpose)
        try:
            spec, mistake = remembered.applied(spec, data, on_record, purpose)
            line = remembered.explanation(spec, data, on_record)
        except InputError:
            if self._needs_profiles:
                raise
            mistake = None
            line = remembered.passed_over(spec.name, on_record)
        cluster = Cluster(
            name=spec.name,
            stack=spec.stack,
            members=spec.members,
            nodes=[],
            unknown=spec.unknown,
            profile=spec.profile,
            profile_mistake=mistake,
        )
        for rank, (name, settings) in enumerate(spec.members.items()):
            if name in reasons:
                cluster.unreachable[name] = reasons[name]
            if name not in nodes:
                continue
            node = nodes[name]
            node.rank = rank
            node.settings = settings
            past.hide_secrets(cluster, pasts[name])
            # What is to be stopped is what runs, whatever the inventory says by now.
            if purpose is Purpose.STOP or "root" in spec.unknown:
                past.take_root(node, pasts[name])
            cluster.nodes.append(node)
        return cluster, line

    def _open(self, node: Node) -> None:
        host = self._hosts[node.name]
        if host not in self._state.activated_hosts:
            raise Unreachable(f"{node.name}: no SSH connection, for the reason given above.")
        if host in self._state.failed_hosts:
            raise Unreachable(f"{node.name}: an earlier operation failed there, as shown above.")
        node.open()


def lock(clusters: Sequence[Cluster]) -> None:
    """Heads first and in order, so that of two deploys started together one goes on."""
    scripts = " ".join(command_line.deploy_files())
    holder = f"{Run.operator()} (pid {os.getpid()}, pyinfra {scripts})"
    for node in (cluster.nodes[0] for cluster in clusters if cluster.nodes):
        node.lock(holder)
    each([node for cluster in clusters for node in cluster.nodes[1:]], lambda node: node.lock(holder))
