"""Reaches as much of the fleet as there is to reach. What would stop a deploy is noted, and passed over."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import gevent
from pyinfra.api.exceptions import ConnectError
from pyinfra.api.host import Host
from pyinfra.api.state import State

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.release import past, remembered
from sparkfleet.remote import login
from sparkfleet.remote.channel import Unreachable
from sparkfleet.remote.node import Node, Session
from sparkfleet.remote.parallel import each
from sparkfleet.site.access import OPTIONAL_SECRETS
from sparkfleet.site.ansible import GROUP
from sparkfleet.site.fleet import PASSED_OVER, ClusterSpec, lab_folder, load_fleet
from sparkfleet.site.host_order import as_listed
from sparkfleet.site.project import stack_path
from sparkfleet.site.purpose import Purpose
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.errors import InputError, SparkfleetError
from sparkfleet_runtime.node.serving.past import Past, survey

Result = TypeVar("Result")

_SECONDS = 120


@dataclass
class Fleet:
    hosts: dict[str, Host]  # by name, as listed
    clusters: list[Cluster] = field(default_factory=list)
    # Every host with an agent. One whose facts cannot be gathered is in no cluster's `nodes`.
    agents: dict[str, Node] = field(default_factory=dict)
    mistakes: list[str] = field(default_factory=list)  # in the inventory and the stacks
    gaps: list[str] = field(default_factory=list)  # what could not be looked at, and why

    def attempt(self, what: str, function: Callable[[], Result]) -> Result | None:
        """No failure and no hang keeps the rest of the report from being written."""
        try:
            with gevent.Timeout(_SECONDS, SparkfleetError(f"no answer in {_SECONDS} s")):
                return function()
        except (SparkfleetError, OSError) as error:
            self.gaps.append(f"{what}: {error}")
        except Exception:
            self.gaps.append(f"{what}: a bug in sparkfleet.\n{traceback.format_exc()}")
        return None


def reach(state: State) -> Fleet:
    members = {host.name: host for host in state.inventory.groups.get(GROUP) or state.inventory}
    fleet = Fleet({name: members[name] for name in as_listed(state.inventory, list(members))})
    fleet.clusters = each(_specs(fleet), partial(_cluster, state, fleet))
    return fleet


def _specs(fleet: Fleet) -> list[ClusterSpec]:
    data = {name: host.data.dict() for name, host in fleet.hosts.items()}
    for own in data.values():
        fleet.mistakes += own.get(PASSED_OVER, [])
    try:
        load_fleet(data, Purpose.REPORT)
    except InputError as error:
        fleet.mistakes += str(error).splitlines()
    return [_with_stack(fleet, spec) for spec in load_fleet(data, Purpose.STOP)]


def _with_stack(fleet: Fleet, spec: ClusterSpec) -> ClusterSpec:
    """The hosts can be checked against the stack, though another setting is wrong or in the vault."""
    if "stack" not in spec.unknown:
        return spec
    try:
        stack = load_stack(stack_path(str(spec.stack.path), lab_folder()))
    except InputError as error:
        fleet.mistakes += str(error).splitlines()
        return spec
    return replace(spec, stack=stack, unknown=spec.unknown - {"stack"})


def _cluster(state: State, fleet: Fleet, spec: ClusterSpec) -> Cluster:
    nodes = []
    unreachable: dict[str, str] = {}
    pasts: dict[str, Past] = {}
    for rank, (name, settings) in enumerate(spec.members.items()):
        host = fleet.hosts[name]
        if state.is_host_in_limit(host):
            nodes.append(Node(name, rank, settings, Session(partial(login.open_channel, state, host))))
        else:
            unreachable[name] = f"{name}: outside --limit."

    def open_node(node: Node) -> bool:
        host = fleet.hosts[node.name]
        try:
            # pyinfra has printed why a login failed, and has not kept it.
            host.connect(show_errors=False, raise_exceptions=True)
            node.open()
        except (ConnectError, Unreachable) as error:
            unreachable[node.name] = str(error)
            return False
        except SparkfleetError:
            fleet.agents[node.name] = node
            raise
        fleet.agents[node.name] = node
        with suppress(SparkfleetError):  # The damage shows among the records.
            pasts[node.name] = node.call(survey)
            if "root" in spec.unknown:
                past.take_root(node, pasts[node.name])
        return True

    opened = each(nodes, lambda node: fleet.attempt(f"{node.name}'s facts", partial(open_node, node)))
    reached = [node for node, is_open in zip(nodes, opened, strict=True) if is_open]
    found = (
        fleet.attempt("the cluster's profile", partial(_with_profile, fleet, spec, reached, pasts)) or spec
    )
    return Cluster(found.name, found.stack, found.members, reached, unreachable, found.unknown, found.profile)


def _with_profile(fleet: Fleet, spec: ClusterSpec, nodes: list[Node], pasts: dict[str, Past]) -> ClusterSpec:
    """With the profile that the nodes remember, as a deploy would plan. Their settings follow it."""
    if spec.unknown - OPTIONAL_SECRETS:
        return spec
    name = remembered.ask(spec, {node.name: node for node in nodes}, pasts, Purpose.REPORT)
    data = {host: fleet.hosts[host].data.dict() for host in spec.members}
    layered, mistake = remembered.applied(spec, data, name, Purpose.REPORT)
    if mistake:
        fleet.mistakes += mistake.splitlines()
        return spec
    for node in nodes:
        node.settings = layered.members[node.name]
    return layered
