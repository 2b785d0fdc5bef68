"""The ranks meet at the same addresses, whichever way the controller comes in."""

import pytest

from sparkfleet import fabric
from sparkfleet.cluster.values import Network
from sparkfleet_runtime.node.system import lan
from tests.fabric.cables import interface, ring, switch
from tests.spark.planning import Plan

MAC = "02:00:00:00:00:01"
LAN = [f"192.0.2.{11 + rank}" for rank in range(4)]
SECOND_LAN = [f"10.9.0.{11 + rank}" for rank in range(4)]
TAILNET = [f"100.64.0.{11 + rank}" for rank in range(4)]
INTERFACES = [
    interface("lo", "127.0.0.1/8", mac="00:00:00:00:00:00", addresses6=["::1"]),
    interface("tailscale0", "100.64.0.11/32", mtu=1280, addresses6=["fd7a::11"]),
    interface("office", "10.8.0.11/24", mtu=1420),
    interface("docker0", "172.17.0.1/16", mac=MAC),
    interface("enp1s0f1np1", "10.200.0.1/24", mac=MAC),
    interface("wlP9s9", "198.51.100.11/24", mac=MAC, wireless=True, addresses6=["2001:db8:1::11"]),
    interface("enP7s7", "192.0.2.11/24", mac=MAC, addresses6=["2001:db8::11"]),
]


@pytest.mark.parametrize("default_routes", [["enP7s7", "wlP9s9"], ["enp1s0f1np1", "enP7s7"], ["office"], []])
@pytest.mark.parametrize(
    "entry", ["192.0.2.11", "2001:db8::11", "100.64.0.11", "fd7a::11", "10.8.0.11", "127.0.0.1", "::1", None]
)
def test_a_node_finds_its_lan_address(entry, default_routes):
    assert lan.address(entry, INTERFACES, default_routes, ["enp1s0f1np1"]) == "192.0.2.11"


def test_the_network_that_ssh_came_over_counts_before_the_default_route():
    for entry in ("198.51.100.11", "2001:db8:1::11"):
        assert lan.address(entry, INTERFACES, ["enP7s7"], []) == "198.51.100.11"


def test_a_tunnel_serves_a_node_without_a_lan():
    assert lan.address(None, INTERFACES[:2], [], []) == "100.64.0.11"
    assert lan.address(None, INTERFACES[:1], [], []) is None


def plan_with(cables, **facts):
    """Each keyword has a value for each rank."""
    plan = Plan(cables._answer, fabric_subnet="10.200.0.0/21")
    for node in plan.cluster.nodes:
        node.facts |= {name: values[node.rank] for name, values in facts.items()}
    return plan.of(fabric.links)


@pytest.mark.parametrize(
    ("ssh", "deployed", "expected"),
    [
        (LAN, [], LAN),
        (SECOND_LAN, [], SECOND_LAN),
        (SECOND_LAN, LAN, LAN),
        (LAN, SECOND_LAN, SECOND_LAN),
        (LAN, TAILNET, TAILNET),
        (LAN, ["203.0.113.1"], LAN),
    ],
)
def test_a_ring_stays_where_it_was_deployed(ssh, deployed, expected):
    cables = ring()
    for rank, node in enumerate(cables.nodes):
        node["others"].append(interface("usb0", f"{SECOND_LAN[rank]}/24"))
        node["others"].append(interface("tailscale0", f"{TAILNET[rank]}/10"))
    plan = plan_with(cables, ssh_address=ssh, rendezvous_addresses=[deployed] * 4)
    assert list(plan.run.find(Network, plan.cluster).rendezvous.values()) == expected


def test_a_connectx_port_that_carries_ssh_by_ipv6_is_left_alone():
    cables = switch()
    cables.ports(0, "p1")[0]["addresses6"] = ["fe80::1"]
    assert plan_with(cables, entry_address=LAN).checks == set()
    assert plan_with(cables, entry_address=["fe80::1", *LAN[1:]]).checks == {"management"}
