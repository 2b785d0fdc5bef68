"""Which addresses the nodes have after a change of members or of cables."""

import pytest

from sparkfleet.fabric import netplan
from sparkfleet.release.plan import Change
from sparkfleet_runtime.errors import SparkfleetError
from tests.fabric.cables import Cables, in_ring, on_switch, ring, switch

PAIR = [{"p0": 0}, {"p1": 0}]
TRIANGLE = in_ring(0, 1, 2)
RING = in_ring(0, 1, 2, 3)
SWITCHED = [{"p1": "switch"}]
# The cables before and after, the members after, and their numbers. No node that stays is cut off.
CHANGES = {
    "one to a pair": ([{}], PAIR, [0, 1], ["p0 0.1", "p1 0.2"]),
    "pair to one": (PAIR, PAIR, [1], ["p1 0.2"]),
    "pair to triangle": (PAIR, TRIANGLE, [0, 1, 2], ["p0 0.1, p1 4.1", "p0 2.2, p1 0.2", "p0 4.3, p1 2.3"]),
    "pair to triangle, the newcomer first": (
        PAIR,
        TRIANGLE,
        [2, 0, 1],
        ["p0 2.3, p1 4.3", "p0 0.1, p1 2.1", "p0 4.2, p1 0.2"],
    ),
    "pair to ring": (
        PAIR,
        RING,
        [0, 1, 2, 3],
        ["p0 0.1, p1 6.1", "p0 2.2, p1 0.2", "p0 4.3, p1 2.3", "p0 6.4, p1 4.4"],
    ),
    "pair to switch": (PAIR, [{"p0": "switch"}, *on_switch(2)], [0, 1, 2], ["p0 0.1", "p1 0.2", "p1 0.3"]),
    "triangle to pair, same cables": (TRIANGLE, TRIANGLE, [1, 2], ["p0 2.2, p1 0.2", "p0 4.3, p1 2.3"]),
    "ring to pair, same cables": (RING, RING, [3, 0], ["p0 6.4, p1 4.4", "p0 0.1, p1 6.1"]),
    "ring, another rank 0": (
        TRIANGLE,
        TRIANGLE,
        [2, 1, 0],
        ["p0 4.3, p1 2.3", "p0 2.2, p1 0.2", "p0 0.1, p1 4.1"],
    ),
    "ring, a node replaced": (
        RING,
        [RING[0], {}, *RING[2:], RING[1]],
        [0, 4, 2, 3],
        ["p0 0.1, p1 6.1", "p0 2.2, p1 0.2", "p0 4.3, p1 2.3", "p0 6.4, p1 4.4"],
    ),
    "switch, rank 0 leaves": (on_switch(4), on_switch(4), [1, 2, 3], ["p1 0.2", "p1 0.3", "p1 0.4"]),
    "switch, another order": (on_switch(3), on_switch(3), [2, 0, 1], ["p1 0.3", "p1 0.1", "p1 0.2"]),
    "switch, a new rank 0": (on_switch(2), on_switch(3), [2, 0, 1], ["p1 0.3", "p1 0.1", "p1 0.2"]),
    "switch, four to eight": (on_switch(4), on_switch(8), range(8), [f"p1 0.{n}" for n in range(1, 9)]),
    "switch, a node replaced": (on_switch(3), on_switch(4), [0, 3, 2], ["p1 0.1", "p1 0.4", "p1 0.3"]),
    "switch, a node that is off replaced": (
        on_switch(3),
        [*SWITCHED, {}, *on_switch(2)],
        [0, 3, 2],
        ["p1 0.1", "p1 0.4", "p1 0.3"],
    ),
}


def serving(wires, **settings):
    cables = Cables(wires)
    cables.serve(**settings)
    return cables


def numbers(cables):
    return [cables.numbers(machine) for machine in cables.members]


def stands(cables, **settings):
    plan = cables.plan(**settings)
    return not plan.problems and not plan.items(Change)


def configure(cables, machine, addresses):
    """As an earlier deploy has left it."""
    cables.nodes[machine]["own_netplan"] = netplan.render(addresses, network_manager=True)
    for port in cables.ports(machine):
        if port["name"] in addresses:
            port.update(addresses=[addresses[port["name"]]], mtu=9000)


def on_p1(first, second):
    return {"enp1s0f1np1": f"{first}/24", "enP2p1s0f1np1": f"{second}/24"}


@pytest.mark.parametrize("name", CHANGES)
def test_nodes_that_stay_keep_their_addresses_and_their_links(name):
    before, after, members, expected = CHANGES[name]
    cables = serving(before)
    cables.recable(after)
    cables.members = list(members)
    cables.serve()
    assert numbers(cables) == expected
    assert cables.events == []
    assert stands(cables)


@pytest.mark.parametrize(
    ("after", "members", "expected"),
    [
        ([{"p0": "switch"}] * 4, [0, 1, 2, 3], ["p0 0.1", "p0 0.2", "p0 0.3", "p0 0.4"]),
        (TRIANGLE, [0, 1, 2], ["p0 0.1, p1 6.1", "p0 2.2, p1 0.2", "p0 6.3, p1 2.3"]),
    ],
)
def test_a_recabled_ring_keeps_what_addresses_it_can(after, members, expected):
    cables = serving(RING)
    cables.recable(after)
    cables.members = members
    cables.serve()
    assert numbers(cables) == expected
    assert stands(cables)


@pytest.mark.parametrize("wires", [on_switch(4), RING])
def test_four_become_two_pairs_at_the_addresses_that_they_have(wires):
    cables = serving(wires, fabric_subnet=None)
    for cluster, members in (("lab", [0, 1]), ("other", [2, 3])):
        cables.members = members
        assert stands(cables, cluster=cluster, fabric_subnet=None)


def test_the_addresses_that_went_by_rank_stand():
    on_a_switch, in_a_ring = switch(), ring()
    for rank in range(4):
        host, back = rank + 1, 2 * ((rank - 1) % 4)
        configure(on_a_switch, rank, on_p1(f"10.200.0.{host}", f"10.200.1.{host}"))
        forward = {
            "enp1s0f0np0": f"10.200.{2 * rank}.{host}/24",
            "enP2p1s0f0np0": f"10.200.{2 * rank + 1}.{host}/24",
        }
        configure(in_a_ring, rank, forward | on_p1(f"10.200.{back}.{host}", f"10.200.{back + 1}.{host}"))
    assert stands(on_a_switch)
    assert stands(in_a_ring)


def test_a_node_that_lost_its_file_gets_the_address_of_its_rank_back():
    cables = serving(on_switch(3))
    cables.members = [2, 0, 1]
    cables.serve()
    cables.nodes[0] = switch().nodes[0]
    cables.serve()
    assert numbers(cables) == ["p1 0.3", "p1 0.1", "p1 0.2"]


@pytest.mark.parametrize("is_off", [False, True])
def test_the_address_of_a_node_that_left_long_ago_is_not_given_out_while_it_answers(is_off):
    cables = serving(on_switch(3))
    cables.members = [0, 1]
    cables.serve()
    cables.recable(on_switch(4))
    for port in cables.ports(3):
        port["up"] = not is_off
    cables.members = [0, 1, 3]
    cables.serve()
    assert numbers(cables) == ["p1 0.1", "p1 0.2", "p1 0.4"]


def test_a_node_that_comes_up_after_the_plan_stops_the_change():
    cables = serving(on_switch(3))
    cables.members = [0, 1]
    cables.serve()
    cables.recable([*on_switch(2), {}, *SWITCHED])
    cables.members = [0, 1, 3]
    plan = cables.plan()
    cables.recable(on_switch(4))
    with pytest.raises(SparkfleetError, match=r"10\.200\.0\.3 was free when the plan was made.*Deploy again"):
        for change in plan.items(Change):
            change.action()
    assert cables.numbers(3) == ""


@pytest.mark.parametrize(
    ("brought", "expected"),
    [
        (on_p1("10.208.0.1", "10.208.1.1"), "10.200.0.4/24"),  # in another block
        (on_p1("10.200.0.1", "10.200.1.1"), "10.200.0.4/24"),  # a member's
        (on_p1("10.200.0.3", "10.200.1.3"), "10.200.0.4/24"),  # that of the node that left
        (on_p1("10.200.0.7", "10.200.1.7"), "10.200.0.7/24"),
        (on_p1("10.200.4.7", "10.200.5.7"), "10.200.0.7/24"),
    ],
)
def test_a_newcomer_with_another_cluster_s_file_gives_way(brought, expected):
    cables = serving(on_switch(3))
    cables.recable(on_switch(4))
    configure(cables, 3, brought)
    cables.members = [3, 0, 1]
    cables.serve()
    assert cables.ports(3, "p1")[0]["addresses"] == [expected]
    assert numbers(cables)[1:] == ["p1 0.1", "p1 0.2"]
    assert stands(cables)


def test_a_router_that_answers_for_every_address_is_named():
    cables = switch(3)
    cables.members = [0, 1]
    cables.ports(2, "p1")[0]["proxy"] = True
    with pytest.raises(SparkfleetError, match="answers for every address"):
        cables.plan()
    cables.deploy(skip_checks="subnet")
    assert numbers(cables) == ["p1 0.1", "p1 0.2"]


@pytest.mark.parametrize("wires", [PAIR, RING, on_switch(4)])
def test_requests_finish_before_new_addresses_cut_the_ranks_off(wires):
    cables = serving(wires)
    cables.deploy(fabric_subnet="10.201.0.0/21")
    assert cables.events[0] == "drain 0"
    assert set(cables.events[1:]) == {f"cut {machine}" for machine in cables.members}


def test_under_networkd_they_finish_before_any_change_of_a_host_s_ports():
    cables = Cables(PAIR)
    cables.nodes[1]["network_manager"] = False
    cables.serve()
    cables.recable(TRIANGLE)
    cables.members = [0, 1, 2]
    cables.serve()
    assert cables.events == ["drain 0", "cut 1", "cut 1"]
