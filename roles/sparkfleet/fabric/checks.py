"""What can be wrong with the links, each fault in its own words."""

from collections.abc import Iterator
from ipaddress import IPv4Interface, IPv4Network

from sparkfleet.cluster.values import Network
from sparkfleet.fabric import netplan, shapes
from sparkfleet.fabric.addressing import Assignment
from sparkfleet.fabric.cabling import sockets
from sparkfleet.fabric.topology import Surveys, misordered, neighbouring
from sparkfleet.release.plan import Problem
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.fabric.addresses import bare
from sparkfleet_runtime.node.fabric.connectx import Port
from sparkfleet_runtime.node.fabric.probes import MTU, Echo
from sparkfleet_runtime.node.fabric.survey import NetworkSurvey

SPEED = 200_000
Target = tuple[Node, str | None, str]  # a peer, our address on the fabric, and its address


def cables(node: Node, survey: NetworkSurvey) -> Iterator[Problem]:
    if not survey["ports"]:
        found = "no ConnectX-7 is on the PCI bus, which it leaves when it has no cable"
        yield Problem(node, "cable", f"{found}. Check the cable, and reboot if it does not come back.")
    elif not sockets(survey):
        yield Problem(node, "cable", "no ConnectX socket has a link. Check the cable, and its other end.")


def speeds(node: Node, survey: NetworkSurvey, used: dict[str, str]) -> Iterator[Problem]:
    by_socket = {}
    for port in survey["ports"]:
        if port["name"] in used and (words := low_speed(port)):
            by_socket[port["socket"]] = words
    for socket, words in by_socket.items():
        remedy = "Fix the switch's port at 200G, or change the cable."
        yield Problem(node, "link-speed", f"socket {socket} {words}. {remedy}")


def low_speed(port: Port) -> str | None:
    speed = port["speed"]
    if speed and speed < SPEED:
        return f"runs at {speed / 1000:g} Gb/s, not {SPEED // 1000}"
    return None


def ports(node: Node, survey: NetworkSurvey, used: dict[str, str], replace: str) -> Iterator[Problem]:
    """`replace` says how to have sparkfleet configure them."""
    yield from speeds(node, survey, used)
    first: dict[IPv4Network, str] = {}
    for port in (port for port in survey["ports"] if port["name"] in used):
        name, subnet = port["name"], IPv4Interface(used[port["name"]]).network
        if port["mtu"] < MTU:
            # An MTU that is set with `ip` is lost in a reboot.
            where = " or ".join(netplan.claims(survey)) or "its configuration"
            remedy = f"Give it `mtu: {MTU}` in {where} and apply that, or {replace}."
            yield Problem(node, "mtu", f"{name} has MTU {port['mtu']}, not {MTU}. {remedy}")
        if first.setdefault(subnet, name) != name:
            found = f"{first[subnet]} and {name} share {subnet}, so either may answer for the other"
            yield Problem(node, "subnet", f"{found}. Give each its own, or {replace}.")
        if not port["rdma"]:
            yield Problem(node, "rdma", f"{name} has no RDMA device. Run `modprobe mlx5_ib`, or reboot.")
        elif not port["roce"]:
            found = f"{port['rdma']} is not active with a RoCE v2 GID for {name}'s address"
            yield Problem(node, "rdma", f"{found}. Take the link down and up, or reboot.")


def adopted(network: Network, surveys: Surveys, replace: str) -> Iterator[Problem]:
    """Whether somebody else's addresses make a switch, or a ring in the ranks' order."""
    if network.ring and (refusal := shapes.ring_too_large(network.cluster)):
        yield Problem(None, "wiring", refusal)
        return
    nodes = network.cluster.nodes
    joined = {(a, b) for a in nodes for b in nodes if network.routes.get((a.name, b.name))}
    if not (gaps := [pair for pair in neighbouring(nodes) if pair not in joined]):
        return
    if advice := misordered(nodes, joined):
        yield Problem(None, "wiring", advice)
        return
    node, things = next((node, theirs) for node in nodes if (theirs := netplan.foreign(surveys[node])))
    found = f"{gaps[0][0]} and {gaps[0][1]} share no subnet on cabled ports"
    whose = f"sparkfleet did not configure them ({node} has {things[0]})"
    yield Problem(None, "netplan", f"{found}, and {whose}. Check the cables and mend that, or {replace}.")


def is_management(node: Node, survey: NetworkSurvey, port: Port) -> bool:
    held = [*map(bare, port["addresses"]), *port["addresses6"]]
    if node.facts["ssh_address"] in held or node.facts.get("entry_address") in held:
        return True
    # A DHCP server on the switch may hand out a gateway, which a host that has another can do without.
    outward = {name for destination, name in survey["routes"] if destination == "default"}
    return port["name"] in outward and outward <= {other["name"] for other in survey["ports"]}


def obstacles(node: Node, survey: NetworkSurvey, ours: IPv4Network) -> Iterator[Problem]:
    """Reports what makes it unsafe for sparkfleet to configure this node's ports."""
    for port in survey["ports"]:
        name = port["name"]
        if is_management(node, survey, port):
            found = f"{name} carries SSH or the only default route, so sparkfleet will not configure it"
            yield Problem(node, "management", f"{found}. Manage the host over its other network.")
        if port["master"]:
            yield Problem(node, "netplan", f"{name} is part of {port['master']}. Take it out by hand.")
    for path in (path for path, alone in netplan.claims(survey).items() if not alone):
        found = f"{path} configures other interfaces too, so sparkfleet will not replace it"
        yield Problem(node, "netplan", f"{found}. Take the ConnectX ports out of it by hand.")
    names = [port["name"] for port in survey["ports"]]
    for destination, name in survey["routes"]:
        # The halves of the address space, which a VPN takes, are default routes by another name.
        subnet = IPv4Network("0.0.0.0/0" if destination == "default" else destination)
        if name not in names and subnet.prefixlen > 1 and subnet.overlaps(ours):
            found = f"{name} routes {destination}, which overlaps the fabric's {ours}"
            yield Problem(node, "subnet", f"{found}. Set sparkfleet_fabric_subnet.")


def targets(node: Node, assignment: Assignment, network: Network) -> Iterator[Target]:
    for peer in (peer for peer in assignment if peer is not node):
        for own in assignment[node].values():
            near = (a for a in assignment[peer].values() if IPv4Interface(a).ip in IPv4Interface(own).network)
            yield from ((peer, bare(own), bare(address)) for address in list(near)[:1])
        if network.ring:
            yield peer, None, network.rendezvous[peer.name]


def echoes(node: Node, results: dict[Target, Echo], small: set[Node]) -> Iterator[Problem]:
    """`small` are the nodes whose own MTU is reported already."""
    failures: dict[tuple[Echo, bool], dict[Node, list[str]]] = {}
    for (peer, source, address), echo in results.items():
        if echo == "none" or (echo == "small" and small.isdisjoint({node, peer})):
            failures.setdefault((echo, bool(source)), {}).setdefault(peer, []).append(address)
    for (echo, on_fabric), peers in failures.items():
        whom = ", ".join(f"{peer} ({', '.join(addresses)})" for peer, addresses in peers.items())
        if not on_fabric:
            remedy = "These ranks meet over the management network: put all hosts on one."
            yield Problem(node, "rendezvous", f"gets no answer from {whom}. {remedy}")
        elif echo == "small":
            found = f"small packets reach {whom}, and those of {MTU} bytes do not"
            yield Problem(node, "mtu", f"{found}. Raise the MTU of the switch's ports to 9216.")
        else:
            remedy = "Check the cables, the switch's bridge, and any firewall."
            yield Problem(node, "ping", f"gets no answer over the fabric from {whom}. {remedy}")
