"""Whether the nodes take each other's TCP connections, and the rule to add where they do not."""

from collections.abc import Iterator, Mapping
from ipaddress import IPv4Address

from sparkfleet.fabric.checks import Target
from sparkfleet.release.plan import Problem
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet_runtime.node.fabric import probes, tcp


def problems(targets: Mapping[Node, list[Target]]) -> Iterator[Problem]:
    """Connects from each node to its targets, which are known to answer pings."""
    for node, callers in _blocked(targets).items():
        sources = sorted(callers, key=IPv4Address)
        whom = ", ".join(dict.fromkeys(str(callers[source]) for source in sources))
        found = f"answers pings from {whom}, and takes no TCP connection, which ranks make to any port"
        yield Problem(node, "tcp", f"{found}. {_remedy(node.call(tcp.firewall), sources)}")


def _blocked(targets: Mapping[Node, list[Target]]) -> dict[Node, dict[str, Node]]:
    """For each node that could not be reached, the addresses that called it, each with its node."""
    nodes = list(targets)
    ports = dict(zip(nodes, each(nodes, lambda node: node.call(tcp.listen)), strict=True))

    def connect(node: Node) -> list[str | None]:
        calls = [probes.Ping(source=source, address=address) for _, source, address in targets[node]]
        return node.call(tcp.connect, calls, [ports[peer] for peer, _, _ in targets[node]])

    results = each(nodes, connect)
    each(nodes, lambda node: node.call(tcp.close, ports[node]))

    blocked: dict[Node, dict[str, Node]] = {}
    for node, sources in zip(nodes, results, strict=True):
        for (peer, _, _), source in zip(targets[node], sources, strict=True):
            if source:
                blocked.setdefault(peer, {})[source] = node
    return blocked


def _remedy(firewall: tcp.Firewall | None, sources: list[str]) -> str:
    for_each = f"for a in {' '.join(sources)}; do sudo"
    if firewall == "ufw":
        return f"ufw is active there. Run `{for_each} ufw allow from $a; done`."
    if firewall == "firewalld":
        trust = "firewall-cmd --permanent --zone=trusted --add-source=$a"
        return f"firewalld is active there. Run `{for_each} {trust}; done; sudo firewall-cmd --reload`."
    if firewall == "iptables":
        return f"Run `{for_each} iptables -I INPUT -s $a -j ACCEPT; done` there, and save the rules."
    if firewall == "nftables":
        return f"Put `ip saddr {{ {', '.join(sources)} }} accept` first in its nftables input chain."
    return (
        f"It shows no firewall. Let TCP from {', '.join(sources)} out of those hosts, and through the switch."
    )
