"""Brings each node's exporter and command in line with the settings."""

from collections.abc import Iterator
from ipaddress import ip_address

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.values import Network
from sparkfleet.release.plan import Change, Item, Problem, Run
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.site.access import wants_tls
from sparkfleet_runtime.node.monitoring import setup
from sparkfleet_runtime.node.monitoring.config import Config
from sparkfleet_runtime.node.monitoring.setup import MonitoringStatus, Names
from sparkfleet_runtime.node.serving import control
from sparkfleet_runtime.node.system import ports


def changes(run: Run, cluster: Cluster) -> Iterator[Item]:
    """A setting that lies in a closed vault is unknown, so what the nodes have of it is no drift."""
    if not cluster.complete:
        return  # The links cannot be worked out from some of the nodes.
    network = run.find(Network, cluster)

    def plan(node: Node) -> list[Item]:
        found = node.call(setup.survey)
        items: list[Item] = []
        if "metrics_key" not in cluster.unknown:
            items += _metrics(cluster, node, found, _links(node, network))
        if "notify_command" not in cluster.unknown:
            items += _command(cluster, node, found)
        return items

    for items in each(cluster.nodes, plan):
        yield from items


def _metrics(cluster: Cluster, node: Node, found: MonitoringStatus, links: list[str]) -> Iterator[Item]:
    settings = node.settings
    if not settings.metrics_key:
        if found["unit"] is not None or found["key"]:
            yield Change(
                [node], "stop offering metrics, and remove their key", node.action(setup.remove_metrics)
            )
        return
    key = settings.metrics_key.get_secret_value()
    if found["key"] != setup.digest(key):
        verb = "replace" if found["key"] else "set"
        yield Change([node], f"{verb} the metrics key (****)", node.action(setup.set_key, key))
    tls = wants_tls(settings, cluster.unknown)
    wanted = Config(host=settings.metrics_host, port=settings.metrics_port, tls=tls, links=links)
    if summary := _start_needed(node, found, wanted):
        yield from _obstacles(node, wanted)
        yield Change([node], summary, node.action(setup.start_metrics, wanted))


def _start_needed(node: Node, found: MonitoringStatus, wanted: Config) -> str | None:
    before = found["config"]
    if not before or found["unit"] is None:
        return f"offer metrics at {_url(wanted)}"
    if _url(before) != _url(wanted):
        return f"offer metrics at {_url(wanted)}, in place of {_url(before)}"
    if before != wanted:
        return "have the metrics follow the new links"
    if found["unit"] != setup.unit_text(node.layout):
        return f"write {setup.UNIT}"
    if not node.call(setup.is_exporting):
        return f"enable and start {setup.UNIT}"
    return None


def _obstacles(node: Node, wanted: Config) -> Iterator[Problem]:
    for listener in node.call(ports.taken, [wanted["port"]]):
        taken = f"port {wanted['port']} is taken by {listener['owner']}"
        yield Problem(node, "port", f"{taken}. Stop it, or set sparkfleet_metrics_port.")
    # This deploy may be the one that gives a link its address.
    host, links = wanted["host"], wanted["links"]
    if not (ip_address(host).is_unspecified or host in links or node.call(control.own_addresses, [host])):
        remedy = "Set it for each host, or leave it out"
        yield Problem(node, None, f"does not have {host}, its sparkfleet_metrics_host. {remedy}.")


def _command(cluster: Cluster, node: Node, found: MonitoringStatus) -> Iterator[Item]:
    if not node.settings.notify_command:
        if found["command"]:
            yield Change([node], "remove the notify command", node.action(setup.remove_command))
        return
    command = node.settings.notify_command.get_secret_value()
    names = Names(cluster=cluster.name, host=node.name)
    action = node.action(setup.set_command, command, names)
    if found["command"] != setup.digest(command):
        # bash's own message would quote the command.
        if not node.call(setup.is_valid_command, command):
            yield Problem(node, None, "bash cannot parse sparkfleet_notify_command. Try it with `bash -n`.")
        yield Change([node], f"{'replace' if found['command'] else 'set'} the notify command (****)", action)
    elif found["names"] != names:
        yield Change([node], "give the notify command the new names of cluster and host", action)


def _links(node: Node, network: Network | None) -> list[str]:
    if not network or len(network.rendezvous) < 2:
        return []
    links = {network.rendezvous[node.name]}
    for (_, target), addresses in network.routes.items():
        if target == node.name:
            links.update(addresses)
    return sorted(links)


def _url(config: Config) -> str:
    scheme = "https" if config["tls"] else "http"
    return f"{scheme}://{with_port(config['host'], config['port'])}"


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
