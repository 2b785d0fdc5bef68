"""Our netplan file, and what other people's say of the ConnectX ports."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import IPv4Interface
from typing import Any

import yaml

from sparkfleet_runtime.node.fabric.connectx import Port
from sparkfleet_runtime.node.fabric.probes import MTU
from sparkfleet_runtime.node.fabric.survey import NetworkSurvey

_HEADER = (
    "# Written by sparkfleet, which undoes edits. To keep a configuration of your own, remove this file.\n"
)
_KEPT_HEADER = (
    "# sparkfleet found these settings in effect and in no file. Remove this one if you write your own.\n"
)
MAX_BYTES = 1 << 18


def render(addresses: Mapping[str, str], network_manager: bool) -> str:
    ethernets = {name: _stanza(name, address, network_manager) for name, address in addresses.items()}
    return _HEADER + _document(ethernets)


def render_kept(addresses: Mapping[str, str], mtu_only: Collection[str], survey: NetworkSurvey) -> str:
    """Each port keeps the MTU that it has. netplan adds a lone MTU to what other files say of the port."""
    ethernets = {}
    for port in survey["ports"]:
        name = port["name"]
        if name in addresses:
            ethernets[name] = _stanza(name, addresses[name], survey["network_manager"]) | {"mtu": port["mtu"]}
        elif name in mtu_only:
            ethernets[name] = {"mtu": port["mtu"]}
    return _KEPT_HEADER + _document(ethernets)


def ports_in(text: str) -> dict[str, dict[str, Any]]:
    """Returns the definition of each Ethernet interface, by its name in the file."""
    stanzas = _table(_network(text), "ethernets")
    return {name: _table(stanzas, name) for name in stanzas}


def own_addresses(survey: NetworkSurvey) -> dict[str, str]:
    return addresses_in(survey["own_netplan"])


def addresses_in(text: str) -> dict[str, str]:
    """Returns each port's address in a file of ours. What an edit has made unreadable is left out."""
    found = {}
    for name, stanza in ports_in(text).items():
        listed = stanza.get("addresses")
        if listed and isinstance(listed, list):
            with suppress(ValueError):
                found[name] = str(IPv4Interface(str(listed[0])))
    return found


def foreign(survey: NetworkSurvey) -> list[str]:
    """Whatever else configures the ports. An installer's DHCP entry that got no address does not count."""
    own = own_addresses(survey)
    found = [f"{port['master']} on {port['name']}" for port in survey["ports"] if port["master"]]
    strays = [
        f"{a} on {p['name']}" for p in survey["ports"] for a in p["addresses"] if a != own.get(p["name"])
    ]
    return found + (list(claims(survey)) or strays[:1])


def claims(survey: NetworkSurvey) -> dict[str, bool]:
    """The files that give a port an address, each with whether it is about such ports alone."""
    found = {}
    for path, text in survey["other_netplans"].items():
        stanzas = list(_stanzas(text, survey["ports"]))
        if any(ports and _gives_address(stanza, ports, survey) for stanza, ports in stanzas):
            found[path] = all(ports for _, ports in stanzas)
    return found


def _document(ethernets: dict[str, dict[str, Any]]) -> str:
    return str(yaml.safe_dump({"network": {"version": 2, "ethernets": ethernets}}))


def _stanza(name: str, address: str, network_manager: bool) -> dict[str, Any]:
    # The renderer is named here and not for the file, where it would also hold for the management interface.
    stanza: dict[str, Any] = {"renderer": "NetworkManager" if network_manager else "networkd"}
    if network_manager:
        # The priority is over the profile that NetworkManager makes up for every new port.
        priority = {"connection.autoconnect-priority": "100"}
        stanza["networkmanager"] = {"name": f"sparkfleet-{name}", "passthrough": priority}
    # Optional, so that a boot does not wait for a neighbour.
    fixed = {"dhcp4": False, "dhcp6": False, "link-local": [], "mtu": MTU, "optional": True}
    return stanza | fixed | {"addresses": [address]}


def _gives_address(stanza: dict[str, Any], ports: list[Port], survey: NetworkSurvey) -> bool:
    own = own_addresses(survey)
    leased = any(address != own.get(port["name"]) for port in ports for address in port["addresses"])
    return leased or bool(stanza.get("addresses"))


def _stanzas(text: str, ports: list[Port]) -> Iterator[tuple[dict[str, Any], list[Port]]]:
    """Each interface definition, with the ports that it applies to."""
    network = _network(text)
    for kind in network:
        for name in _table(network, kind).keys() - {"renderer"}:
            stanza = _table(network[kind], name)
            yield stanza, [port for port in ports if kind == "ethernets" and _applies(name, stanza, port)]


def _applies(name: str, stanza: dict[str, Any], port: Port) -> bool:
    match = _table(stanza, "match")
    if "macaddress" in match:
        return str(match["macaddress"]).lower() == port["mac"]
    return fnmatchcase(port["name"], str(stanza.get("set-name") or match.get("name") or name))


# A plan asks about each file many times, and PyYAML is slow. No caller changes the result.
@lru_cache(maxsize=64)
def _network(text: str) -> dict[str, Any]:
    """Empty if it cannot be read, which `netplan generate` then reports. All values stay text, as there."""
    try:
        return _table(yaml.load(text[:MAX_BYTES], yaml.BaseLoader), "network")
    except (yaml.YAMLError, RecursionError):
        return {}


def _table(parent: object, key: str) -> dict[str, Any]:
    child = parent.get(key) if isinstance(parent, dict) else None
    return child if isinstance(child, dict) else {}
