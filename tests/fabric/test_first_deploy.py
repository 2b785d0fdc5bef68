"""Hosts as their owners have set them up: by DHCP, by `ip`, or behind a firewall."""

import re

import pytest
import yaml

from sparkfleet.cluster.values import Cell
from sparkfleet.release.plan import Change, Note
from sparkfleet_runtime.node.fabric.netplan import KEPT
from tests.fabric.cables import ring, switch

THEIRS = "/etc/netplan/40-cx7.yaml"
TWINS = ("enp1s0f1np1", "enP2p1s0f1np1")
DHCP = "network:\n  version: 2\n  ethernets:\n" + "".join(
    f"    {name}:\n      dhcp4: true\n" for name in TWINS
)


def leased(text=DHCP):
    """As NVIDIA's playbook for a switch advises, from a server that hands out a gateway."""
    cables = switch().by_hand(subnets=1, mtu=1500)
    for node in cables.nodes:
        node["other_netplans"] = {THEIRS: text}
        node["routes"] = [*(["default", name] for name in TWINS), *node["routes"]]
    return cables


def diff_of(plan):
    return next(change.diff for change in plan.items(Change) if change.summary.startswith("give"))


def test_the_remedy_for_dhcp_with_a_gateway_works():
    cables = leased()
    refusal = cables.plan()
    assert refusal.checks == {"mtu", "subnet"}
    assert all(line.endswith("replace: true.") for line in re.findall(r"(.*) \[check", refusal.problems))
    assert cables.deploy(fabric_replace=True).rendezvous["spark-2"] == "10.200.0.2"
    assert (cables.plan().problems, cables.plan().items(Change)) == ("", [])


def without_other_gateway(node):
    node["routes"].remove(["default", "enP7s7"])


def in_the_installer_s_file(node):
    node["other_netplans"][THEIRS] += "    enP7s7: {dhcp4: true}\n"


def with_a_vpn(node):
    node["routes"].append(["10.0.0.0/8", "tun0"])


@pytest.mark.parametrize("spoil", [without_other_gateway, in_the_installer_s_file, with_a_vpn])
def test_advice_to_replace_says_at_once_what_would_refuse_that(spoil):
    cables = leased()
    spoil(cables.nodes[2])
    obstacle = cables.plan(fabric_replace=True).problems.splitlines()[0]
    message = obstacle.removeprefix("spark-3: ").partition(" [check")[0]
    advice = cables.plan().problems.splitlines()
    assert advice
    assert all(f"That waits on spark-3, where {message}" in line for line in advice)


def test_our_own_ports_need_no_setting_to_be_mended():
    cables = switch()
    cables.deploy()
    cables.ports(1, "p1")[0]["mtu"] = 1500
    problems = cables.plan(ranks=[0, 1]).problems
    assert "or have it configured by a deploy to all nodes. [check: mtu]" in problems


def test_replacing_a_file_shows_what_goes_and_what_comes():
    lines = diff_of(leased().plan(fabric_replace=True)).splitlines()
    assert lines[:2] == [f"--- {THEIRS}", "+++ /dev/null"]
    assert {"-      dhcp4: true", "+      mtu: 9000", "+      - 10.200.0.1/24"} <= set(lines)


def test_also_where_a_spare_port_is_off_and_the_new_addresses_are_chosen_later():
    cables = leased()
    cables.ports(0, "p0")[0]["up"] = False
    change = cables.plan(fabric_replace=True).items(Change)[0]
    assert change.summary.endswith(f"for a switch; rename {THEIRS} to *.replaced")
    assert change.diff.count(f"--- {THEIRS}") == 1


@pytest.mark.parametrize(
    "secret",
    [
        "      auth: {method: peap, password: hunter2}\n",
        "      auth:\n        client-key-password: |\n          hunter2\n",
        "      networkmanager:\n        passthrough:\n          802-1x.pin: hunter2\n",
        "      set-name: enP2p1s0f1np1\n      match: {name: &word hunter2}\n      auth: {password: *word}\n",
        "      # the switch's password is hunter2\n",
    ],
)
def test_no_secret_of_a_replaced_file_is_shown(secret):
    diff = diff_of(leased(DHCP + secret).plan(fabric_replace=True))
    assert "dhcp4: true" in diff
    assert "hunter2" not in diff


@pytest.mark.parametrize("edit", ["  wifis: {w: {access-points: {a: {password: hunter2}}}}\n", "[ hunter2\n"])
def test_nor_is_one_that_was_added_to_our_file(edit):
    cables = switch()
    cables.deploy()
    cables.nodes[0]["own_netplan"] += edit
    diff = diff_of(cables.plan(fabric_replace=True))
    assert diff
    assert "hunter2" not in diff


@pytest.mark.parametrize("make", [switch, ring])
def test_addresses_that_no_file_holds_are_written_down_as_they_are(make):
    cables = make().by_ip()
    before = {port["name"]: port["addresses"] for port in cables.ports(1) if port["addresses"]}
    [summary] = cables.plan().changes(1)
    assert "no file holds that and a reboot would lose it" in summary
    cables.deploy()
    stanzas = yaml.safe_load(cables.nodes[1]["other_netplans"][str(KEPT)])["network"]["ethernets"]
    assert {name: stanza["addresses"] for name, stanza in stanzas.items()} == before
    assert cables.events == []
    assert cables.plan().items(Change) == []
    assert f"rename {KEPT}" in cables.plan(fabric_replace=True).changes(1)[1]


def test_one_address_that_is_set_anew_leaves_the_others_in_the_file():
    cables = switch().by_ip()
    cables.deploy()
    cables.ports(1, "p1")[0]["addresses"] = cables.nodes[1]["transient"] = ["172.16.0.99/24"]
    [change] = cables.plan().items(Change)
    assert re.findall(r"^([-+]) +- (.*)", change.diff, re.M) == [
        ("-", "172.16.0.11/24"),
        ("+", "172.16.0.99/24"),
    ]


def test_so_is_an_mtu_that_their_file_lacks():
    cables = switch().by_hand()
    cables.nodes[0]["other_netplans"] = {THEIRS: DHCP.replace("dhcp4: true", "addresses: [172.16.0.1/24]")}
    assert cables.plan().changes()[0].startswith("keep enp1s0f1np1 at MTU 9000, enP2p1s0f1np1 at MTU 9000")
    cables.deploy()
    kept = yaml.safe_load(cables.nodes[0]["other_netplans"][str(KEPT)])
    assert kept["network"]["ethernets"] == {name: {"mtu": 9000} for name in TWINS}
    assert cables.plan().items(Change) == []


def rebooted(cables, *, served):
    if served:
        cables.serve(skip_checks="persist")
    assert not any(node["other_netplans"] for node in cables.nodes)
    for port in cables.ports(2):
        port.update(addresses=[], mtu=1500)
    return cables


@pytest.mark.parametrize("make", [switch, ring])
def test_a_cluster_that_has_lost_such_addresses_gets_new_ones(make):
    cables = rebooted(make().by_ip(), served=True)
    assert "spark-3 lost them" in cables.plan().items(Note)[0].text
    assert cables.deploy().routes["spark-2", "spark-3"][0].startswith("10.200.")
    assert (cables.plan().problems, cables.plan().items(Change)) == ("", [])


def test_unless_they_are_somebody_s_work_in_progress_or_their_script_s():
    assert rebooted(ring().by_ip(), served=False).plan().checks == {"netplan"}
    assert rebooted(ring().by_ip(), served=True).plan(skip_checks="persist").checks == {"netplan"}


@pytest.mark.parametrize(
    ("fields", "check", "detail"),
    [
        ({"mtu": 1500}, "mtu", "enp1s0f1np1 has MTU 1500, not 9000"),
        ({"speed": 100000}, "link-speed", "enp1s0f1np1 runs at 100 Gb/s, not 200"),
        ({"addresses": []}, None, "enp1s0f1np1 has lost its address"),
    ],
)
def test_status_marks_the_row_and_names_the_port(fields, check, detail):
    cables = switch()
    cables.serve()
    cables.ports(2, "p1")[0].update(fields)
    marked = [(cell.node.name, cell.detail) for cell in cables.plan().items(Cell) if not cell.ok]
    assert marked == [("spark-3", detail)]
    if check:
        assert all(cell.ok for cell in cables.plan(skip_checks=check).items(Cell))


@pytest.mark.parametrize(
    ("firewall", "rule"),
    [
        ("ufw", "for a in 172.16.0.11 172.16.1.12; do sudo ufw allow from $a; done"),
        ("firewalld", "--zone=trusted --add-source=$a"),
        ("iptables", "sudo iptables -I INPUT -s $a -j ACCEPT"),
        ("nftables", "ip saddr { 172.16.0.11, 172.16.1.12 } accept"),
        (None, "It shows no firewall"),
    ],
)
def test_a_firewall_is_found_with_the_rule_to_add(firewall, rule):
    cables = switch(2).by_hand()
    cables.firewalls[0] = firewall
    plan = cables.plan()
    assert plan.checks == {"tcp"}
    assert plan.problems.startswith("spark-1: answers pings from spark-2, and takes no TCP connection")
    assert rule in plan.problems
    assert not cables.plan(skip_checks="tcp").problems


def test_on_a_ring_the_rule_covers_the_network_where_ranks_meet():
    cables = ring().by_hand()
    cables.firewalls[0] = "ufw"
    assert "192.0.2.12 192.0.2.13 192.0.2.14; do" in cables.plan().problems
