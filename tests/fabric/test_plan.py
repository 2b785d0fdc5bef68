"""What the fabric role makes of cables and configurations."""

import pytest

from sparkfleet.cluster.values import Cell, Network
from sparkfleet.fabric.addressing import named_block
from sparkfleet.release.plan import Change
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.errors import SparkfleetError
from tests.fabric.cables import Cables, in_ring, interface, ring, switch

THEIRS = "/etc/netplan/40-cx7.yaml"
STATIC = "network:\n  ethernets:\n    enp1s0f1np1:\n      addresses: [172.16.0.1/24]\n      mtu: 9000\n"
FABRICS = {
    "none": lambda: Cables([{}]),
    "none, cabled": lambda: switch(1),
    "pair": lambda: Cables([{"p0": 0}, {"p0": 0}]),
    "pair, crossed": lambda: Cables([{"p0": 0}, {"p1": 0}]),
    "pair, two cables": lambda: Cables([{"p0": 0, "p1": 1}] * 2),
    "pair, two crossed cables": lambda: ring((0, 1)),
    "pair, two crossed cables, off": lambda: ring((0, 1)).switched_off(),
    "pair, each twice on a switch": lambda: Cables([{"p0": "switch", "p1": "switch"}] * 2),
    "triangle": lambda: ring((0, 1, 2)),
    "triangle, backwards": lambda: ring((0, 2, 1)),
    "triangle, like sockets": lambda: Cables([{"p0": 0, "p1": 1}, {"p0": 0, "p1": 2}, {"p0": 2, "p1": 1}]),
    "ring": ring,
    "ring, backwards": lambda: ring((0, 3, 2, 1)),
    "switch": switch,
    "switch, three": lambda: switch(3),
    "switch, eight": lambda: switch(8),
    "switch, mixed sockets": lambda: Cables([{"p0": "switch"}, {"p1": "switch"}] * 2),
    "switch, two cables": lambda: Cables([{"p0": "switch", "p1": "switch"}] * 4),
    "switch, off": lambda: switch().switched_off(),
    "switch, seven, off": lambda: switch(7).switched_off(),
}
STATUS = {
    "none": "none",
    "pair": "pair 200G",
    "triangle": "triangle 200G+200G",
    "ring": "ring 200G+200G",
    "switch": "switch 200G",
}


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("name", FABRICS)
def test_the_network_is_known_before_it_is_configured_and_then_stands(name, is_named):
    shape = name.partition(",")[0]
    cables = FABRICS[name]()
    planned, again = cables.deploy(fabric=shape if is_named else "auto"), cables.plan()
    assert (again.problems, again.items(Change)) == ("", [])
    assert vars(again.items(Network)[0]) | {"cluster": None} == vars(planned) | {"cluster": None}
    assert planned.ring == (shape in ("triangle", "ring"))
    assert {cell.text for cell in again.items(Cell)} == {STATUS[shape]}


def test_a_lone_host_needs_no_connectx_whatever_the_inventory_says():
    cables = Cables([{}])
    cables.nodes[0]["ports"] = []
    assert cables.deploy(fabric="ring").rendezvous == {"spark-1": "127.83.0.0"}


def test_a_pair_moves_to_its_spare_cable_at_the_same_addresses():
    cables = ring((0, 1))
    before = cables.deploy()
    assert [cables.numbers(0), cables.numbers(1)] == ["p0 0.1", "p1 0.2"]
    cables.recable([{"p1": 1}, {"p0": 1}])
    assert cables.deploy().rendezvous == before.rendezvous
    assert [cables.numbers(0), cables.numbers(1)] == ["p1 0.1", "p0 0.2"]


def test_ranks_meet_on_a_switch_s_fabric_and_beside_a_ring():
    network = switch().deploy()
    assert list(network.rendezvous.values()) == [f"10.200.0.{n}" for n in (1, 2, 3, 4)]
    assert network.routes["spark-1", "spark-3"] == ["10.200.0.3", "10.200.1.3"]
    network = ring().deploy()
    assert list(network.rendezvous.values()) == [f"192.0.2.{n}" for n in (11, 12, 13, 14)]
    assert network.routes["spark-1", "spark-3"] == []
    assert network.routes["spark-1", "spark-4"] == ["10.200.6.4", "10.200.7.4"]


def test_a_ring_meets_on_the_wire_and_lets_wifi_through_the_firewall():
    cables = ring()
    for rank, node in enumerate(cables.nodes):
        node["others"][2] = interface("wlP9s9", f"192.0.2.{11 + rank}/24", wireless=True)
        node["others"].append(interface("enP7s7", f"192.0.2.{21 + rank}/24"))
    network = cables.deploy()
    assert network.rendezvous["spark-2"] == "192.0.2.22"
    assert network.sources == {f"192.0.2.{first + rank}" for first in (11, 21) for rank in range(4)}


def test_a_ring_that_was_off_needs_the_setting_or_a_second_run():
    assert ring().switched_off().deploy(fabric="ring").ring
    cables = ring().switched_off()
    with pytest.raises(SparkfleetError, match=r"cabled as a ring.*deploy again"):
        cables.deploy()
    assert cables.plan().items(Change) == []


def test_swapped_ring_cables_are_followed():
    cables = ring()
    cables.deploy()
    cables.wires[1] = {"p0": cables.wires[1]["p1"], "p1": cables.wires[1]["p0"]}
    assert [change.nodes[0].name for change in cables.plan().items(Change)[1:-1]] == ["spark-2"]
    cables.deploy()
    assert cables.ports(1, "p1")[0]["addresses"] == ["10.200.2.2/24"]


@pytest.mark.parametrize("make", [switch, ring])
def test_a_working_configuration_is_kept_until_told_otherwise(make):
    cables = make().by_hand()
    cables.nodes[0]["other_netplans"] = {THEIRS: STATIC}
    assert cables.plan().items(Change) == []
    assert cables.deploy().routes["spark-1", "spark-2"] == ["172.16.0.11", "172.16.1.12"]
    assert f"rename {THEIRS}" in cables.plan(fabric_replace=True).changes()[1]
    assert cables.deploy(fabric_replace=True).routes["spark-1", "spark-2"] == ["10.200.0.2", "10.200.1.2"]


def test_an_installer_s_dhcp_entry_is_nobody_s_configuration():
    cables = switch()
    text = "network:\n  ethernets:\n    enP7s7: {dhcp4: true}\n    enp1s0f1np1: {dhcp4: true}\n"
    cables.nodes[0]["other_netplans"] = {"/etc/netplan/50-cloud-init.yaml": text}
    cables.deploy()
    assert cables.nodes[0]["own_netplan"] and cables.nodes[0]["other_netplans"]


def test_with_a_limit_nothing_is_configured_and_the_rest_is_routed():
    assert switch().plan(ranks=[1, 2]).items(Change) == []
    cables = ring()
    cables.deploy()
    plan = cables.plan(ranks=[0, 1, 2])
    assert (plan.problems, plan.items(Change)) == ("", [])
    assert plan.items(Network)[0].routes["spark-2", "spark-3"] == ["10.200.2.3", "10.200.3.3"]


def deployed(cables):
    cables.deploy()
    return cables


def node(cables, **fields):
    cables.nodes[2].update(fields)
    return cables


def port(cables, **fields):
    cables.ports(2, "p1")[0].update(fields)
    return cables


def wired(cables, wires):
    cables.wires[2] = wires
    return cables


def isolated(cables):
    cables.nodes[2]["others"][2]["isolated"] = True
    return cables


REPLACE = {"fabric_replace": True}
MIXED = {THEIRS: STATIC + "    enP7s7: {dhcp4: true}\n"}
BY_MAC = {
    THEIRS: "network: {ethernets: {cx: {match: {macaddress: 02:00:00:00:02:01}, addresses: [10.0.0.1/8]}}}"
}
FAULTS = [
    (lambda: node(switch(), ports=[]), {}, "cable", "spark-3: no ConnectX-7 is on the PCI bus"),
    (lambda: wired(switch(), {}), {}, "cable", "spark-3: no ConnectX socket has a link"),
    (lambda: wired(deployed(switch()), {}), {}, "cable", "spark-3: no ConnectX socket has a link"),
    (lambda: wired(deployed(ring()), {"p0": 2}), {}, "cable", "spark-3: has a link on one ConnectX socket"),
    (lambda: port(switch(), speed=100000), {}, "link-speed", "spark-3: socket p1 runs at 100 Gb/s"),
    (lambda: port(switch().by_hand(), mtu=1500), {}, "mtu", "spark-3: enp1s0f1np1 has MTU 1500"),
    (lambda: switch().by_hand(subnets=1), {}, "subnet", "enp1s0f1np1 and enP2p1s0f1np1 share 172.16.0.0/24"),
    (lambda: node(switch(), routes=[["10.0.0.0/8", "tun0"]]), {}, "subnet", "tun0 routes 10.0.0.0/8"),
    (lambda: port(deployed(switch()), roce=False), {}, "rdma", "rocep1s0f1 is not active with a RoCE v2"),
    (lambda: port(deployed(switch()), rdma=None), {}, "rdma", "enp1s0f1np1 has no RDMA device"),
    (lambda: wired(switch(), {"p1": "another VLAN"}), {}, "wiring", "spark-3: hears no other node"),
    (lambda: Cables([{"p0": 1}, {"p0": 1}, {"p0": 2}, {"p0": 2}]), {}, "wiring", "from spark-3, spark-4"),
    (lambda: ring((0, 2, 1, 3)), {}, "wiring", "the ring runs spark-1, spark-3, spark-2, spark-4"),
    (lambda: ring((0, 2, 1, 3)).by_hand(), {}, "wiring", "the ring runs spark-1, spark-3, spark-2, spark-4"),
    (lambda: wired(ring(), {"p0": 2, "p1": 9}), {}, "wiring", "spark-3: has no cable to spark-2"),
    (ring, {"fabric": "switch"}, "wiring", "Cable all hosts to one switch"),
    (lambda: Cables([{"p0": 0}, {"p0": 1}]), {}, "wiring", "Cable the two hosts to each other, or to one"),
    (lambda: Cables([{"p0": 0}, {"p0": 0, "p1": 1}, {"p0": 1}]), {}, "cable", "and a triangle needs both"),
    (lambda: Cables(in_ring(0, 1, 2, 3)[:3]), {}, "wiring", "no cable to spark-3. Cable each of the three"),
    (lambda: ring(range(5)).by_hand(), {}, "wiring", "a ring holds at most 4"),
    (lambda: wired(switch().by_hand(), {"p1": "another VLAN"}), {}, "ping", "from spark-3 (172.16.0.21, 172"),
    (lambda: isolated(deployed(ring())), {}, "rendezvous", "no answer from spark-3 (192.0.2.13)"),
    (lambda: node(switch(), other_netplans={THEIRS: STATIC}), {}, "netplan", f"(spark-3 has {THEIRS})"),
    (lambda: node(switch(), other_netplans=BY_MAC), {}, "netplan", f"(spark-3 has {THEIRS})"),
    (lambda: node(switch(), other_netplans=MIXED), REPLACE, "netplan", "configures other interfaces too"),
    (lambda: port(switch(), master="bond0"), REPLACE, "netplan", "enp1s0f1np1 is part of bond0"),
    (lambda: port(switch(), addresses=["192.0.2.13/24"], mtu=9000), REPLACE, "management", "carries SSH"),
]


@pytest.mark.parametrize(("make", "settings", "check", "words"), FAULTS)
def test_each_fault_has_its_own_message_and_can_be_skipped(make, settings, check, words):
    plan = make().plan(**settings)
    assert plan.checks == {check}, plan.problems
    assert words in plan.problems
    skipping = make().plan(**settings, skip_checks=[check])
    assert not skipping.problems
    assert list(skipping.items(Network)[0].rendezvous) == list(skipping.cluster.members)


@pytest.mark.parametrize(
    ("wires", "setting", "words"),
    [
        (in_ring(*range(5)), "auto", "5 hosts are cabled to each other, and a ring holds at most 4. Cable"),
        (in_ring(*range(8)), "auto", "8 hosts are cabled to each other"),
        (in_ring(*range(6)), "ring", "is ring, which is for 3 or 4. Set it to switch,"),
        (in_ring(0, 1), "ring", "lab has 2 hosts, and sparkfleet_fabric is ring"),
        (in_ring(0, 1, 2), "pair", "which is for 2. Set it to triangle or switch,"),
        (in_ring(0, 1, 2, 3), "none", "which is for 1. Set it to ring or switch,"),
    ],
)
def test_a_cabling_for_another_number_of_hosts_is_refused(wires, setting, words):
    plan = Cables(wires).plan(fabric=setting, skip_checks=["wiring", "cable"])
    assert words in plan.problems
    assert plan.items(Change) == []


def test_too_large_a_ring_that_was_off_gets_no_addresses():
    cables = ring(range(5)).switched_off()
    with pytest.raises(SparkfleetError, match="a ring holds at most 4"):
        cables.deploy()
    assert not any(node["own_netplan"] for node in cables.nodes)


def test_a_port_that_carries_the_only_default_route_is_left_alone_even_with_the_check_skipped():
    cables = node(switch(), routes=[["default", "enp1s0f1np1"]])
    assert not any("give" in summary for summary in cables.plan(skip_checks="management").changes(2))


def test_clusters_get_different_addresses_by_default():
    assert not named_block(Settings(cluster="lab")).overlaps(named_block(Settings(cluster="lab2")))
    assert str(named_block(Settings(fabric_subnet="10.8.0.0/16"))) == "10.8.0.0/21"


@pytest.mark.parametrize("subnet", ["10.0.0.0/24", "10.0.0.1/21", "fd00::/16", "auto", 7])
def test_a_subnet_without_room_is_refused(subnet):
    with pytest.raises(ValueError, match="room for eight /24 subnets"):
        Settings(fabric_subnet=subnet)
