"""A node's interfaces, routes and netplan, and where its cables lead. Names and addresses are replaced."""

import re
import secrets
from collections.abc import Mapping
from ipaddress import IPv4Interface

from sparkfleet.fabric import netplan
from sparkfleet.remote.node import Node
from sparkfleet.remote.parallel import each
from sparkfleet.report.reach import Fleet
from sparkfleet.report.scrubber import Scrubber
from sparkfleet_runtime.node.fabric import probes
from sparkfleet_runtime.node.fabric.addresses import Interface, bare
from sparkfleet_runtime.node.fabric.survey import NetworkSurvey

Surveys = Mapping[Node, NetworkSurvey]

# The names that the kernel, udev and common programs give. People name others after anything.
_USUAL_NAME = re.compile(
    r"lo|(en|wl|roce|ib)([Ppsfdoun]\d+|np\d+)+"
    r"|(eth|wlan|bond|br|docker|virbr|tailscale|wg|tun|tap|fabric|mlx5_)\d+"
)
_LISTEN_SECONDS = 1.5
_MOST_INTERFACES = 24
_MOST_ROUTES = 64


def name(original: str, scrubber: Scrubber) -> str:
    """Of an interface or an RDMA device."""
    return original if _USUAL_NAME.fullmatch(original) else scrubber.add_name("net", original)


def learn(survey: NetworkSurvey, scrubber: Scrubber) -> None:
    for interface in (*survey["ports"], *survey["others"]):
        name(interface["name"], scrubber)
        scrubber.addresses.known.update(map(bare, interface["addresses"]))


def shown(survey: NetworkSurvey, scrubber: Scrubber) -> dict[str, object]:
    ports = []
    for port in survey["ports"]:
        ports.append({**_interface(port, scrubber), "socket": port["socket"], "speed": port["speed"]})
    others = [one for one in survey["others"] if not one["name"].startswith(("lo", "veth"))]
    routes = []
    for destination, interface, *_ in survey["routes"][:_MOST_ROUTES]:
        routes.append({"to": scrubber.addresses.replace(destination), "dev": name(interface, scrubber)})
    own = {}
    for port_name, address in netplan.own_addresses(survey).items():
        own[name(port_name, scrubber)] = scrubber.addresses.replace(address)
    return {
        "ports": ports,
        "others": [_interface(one, scrubber) for one in others[:_MOST_INTERFACES]],
        "routes": routes,
        "network_manager": survey["network_manager"],
        "restricts_arp": bool(survey["arp_rules"]),
        "own_netplan": own,
        "other_netplans": _other_netplans(survey, scrubber),
    }


def cables(fleet: Fleet, surveys: Surveys) -> dict[Node, dict[str, list[tuple[Node, str]]]]:
    """For each socket with a link, the nodes and sockets whose broadcasts it hears."""
    nodes = list(surveys)
    token = secrets.token_hex(8)

    def listen(node: Node) -> dict[str, list[tuple[Node, str]]]:
        cabled = {port["name"]: port["socket"] for port in surveys[node]["ports"] if port["carrier"]}
        if not cabled or len(nodes) == 1:
            return {}
        call = node.action(probes.neighbours, cabled, token, nodes.index(node), _LISTEN_SECONDS)
        found = {}
        for socket, senders in (fleet.attempt(f"{node.name}'s cables", call) or {}).items():
            found[socket] = [(nodes[sender["rank"]], sender["socket"]) for sender in senders]
        return found

    return dict(zip(nodes, each(nodes, listen), strict=True))


def echoes(fleet: Fleet, surveys: Surveys, node: Node) -> dict[str, str]:
    """What comes back from a jumbo ping to each address on the subnets of the node's ports."""
    if "iputils-ping" in surveys[node]["missing_packages"]:
        return {}
    theirs = [address for peer in surveys if peer is not node for address in _addresses(surveys[peer])]
    pings = []
    for own in _addresses(surveys[node]):
        near = [address for address in theirs if address.ip in own.network]
        pings += [probes.Ping(source=str(own.ip), address=str(address.ip)) for address in near]
    answers = fleet.attempt(f"{node.name}'s pings", node.action(probes.ping, pings)) or []
    return {ping["address"]: answer for ping, answer in zip(pings, answers, strict=False)}


def _addresses(survey: NetworkSurvey) -> list[IPv4Interface]:
    cabled = [port for port in survey["ports"] if port["carrier"] and port["addresses"]]
    return [IPv4Interface(port["addresses"][0]) for port in cabled]


def _interface(interface: Interface, scrubber: Scrubber) -> dict[str, object]:
    replace = scrubber.addresses.replace
    return {
        "name": name(interface["name"], scrubber),
        "mac": replace(interface["mac"]),
        "mtu": interface["mtu"],
        "up": interface["up"],
        "carrier": interface["carrier"],
        "wireless": interface["wireless"],
        "master": interface["master"] and name(interface["master"], scrubber),
        "addresses": [replace(address) for address in interface["addresses"]],
        "addresses6": [replace(address) for address in interface["addresses6"]],
    }


def _other_netplans(survey: NetworkSurvey, scrubber: Scrubber) -> list[dict[str, object]]:
    """What the fabric makes of each file that gives a port an address. None of a file's text is shown."""
    found: list[dict[str, object]] = []
    for path, is_alone in netplan.claims(survey).items():
        text = survey["other_netplans"][path]
        named = [port for port in survey["ports"] if port["name"] in text or port["mac"] in text.lower()]
        found.append(
            {
                "path": scrubber.text(path),
                "ports": [name(port["name"], scrubber) for port in named],
                "dhcp": bool(re.search(r"dhcp4: *[\"']?(true|yes|on)", text, re.IGNORECASE)),
                "configures_others": not is_alone,
            }
        )
    return found
