"""One Spark becomes a pair, a triangle and a pair again, by one serve.py each."""

import re
from types import SimpleNamespace

import pytest

from sparkfleet.synth import synthesize
from tests.sandbox.lab import wait_until
from tests.serving.fleet import Fleet
from tests.spark.host.firmware import LEAVES
from tests.spark.simulation import NCCL_NAMES, P0, P1, Sparks, ring

ONE, TWO, THREE = "spark-1", "spark-2", "spark-3"
SERVE = "deploys/serve.py"
NCCL = "/opt/libnccl.so.2"


@pytest.fixture(scope="module")
def sparks(new_module_lab, tmp_path_factory):
    sparks = Sparks(new_module_lab, tmp_path_factory.mktemp("sizes"), fabric=ring, dgx_os=True, hosts=3)
    sparks.everywhere(f"echo {NCCL_NAMES} > {NCCL}")
    # With twelve layers, each of three stages has one of full attention.
    model = synthesize(sparks.folder / "twelve-layers", experts=8, layers=12)
    sparks.lab.variables |= {"sparkfleet_nccl_library": NCCL, "sparkfleet_model": str(model)}
    return sparks


def serve(sparks, *hosts, **settings):
    """Returns what the deploy said, and how it has left the hosts."""
    said = sparks.deploy(script=SERVE, hosts=hosts, **settings)
    fleet = Fleet(sparks.lab)
    [pid] = fleet.pids(hosts[:1])
    lines = sparks.on(hosts[0], f"tr '\\0' '\\n' < /proc/{pid}/environ").splitlines()
    return SimpleNamespace(
        said=said,
        reply=fleet.request(host=hosts[0]),
        variables=dict(line.split("=", 1) for line in lines),
        addresses={host: dict(sparks.addresses(host)) for host in hosts},
    )


def on(socket, segment, host, block="10.200"):
    return {port: f"{block}.{2 * segment + twin}.{host}/24" for twin, port in enumerate(socket)}


@pytest.fixture(scope="module")
def lone(sparks):
    sparks.on(ONE, f"touch {LEAVES}")
    sparks.lab.cut(ONE, *P0, *P1)
    wait_until(lambda: not sparks.on(ONE, "grep -l 0x15b3 /sys/bus/pci/devices/*/vendor", check=False))
    return serve(sparks, ONE)


@pytest.fixture(scope="module")
def pair(sparks, lone):
    """Two crossed cables. A host outside the cluster is on the first, as if by a switch."""
    sparks.lab.restore(ONE, *P0, *P1)
    sparks.plug(TWO, P0, "cable3")
    sparks.plug(THREE, P1, "cable1")
    # Linux answers ARP on any interface, and NetworkManager leaves this one alone.
    sparks.on(THREE, "ip address add 10.200.0.2/32 dev eth0")
    seen = serve(sparks, ONE, TWO)
    sparks.on(THREE, "ip address delete 10.200.0.2/32 dev eth0")
    return seen


@pytest.fixture(scope="module")
def triangle(sparks, pair):
    sparks.plug(TWO, P0, "cable2")
    sparks.plug(THREE, P1, "cable3")
    sparks.on(ONE, "systemd-run --property=StandardOutput=file:/run/events ip -4 -oneline monitor address")
    seen = serve(sparks, ONE, TWO, THREE)
    seen.events = sparks.on(ONE, "cat /run/events")
    seen.status = sparks.deploy(script="deploys/status.py")
    return seen


@pytest.fixture(scope="module")
def moved(sparks, triangle):
    """The last host leaves, with no change of the cables, and the others get another subnet."""
    refusal = sparks.deploy(script=SERVE, hosts=[ONE, TWO], ok=False, fabric="triangle")
    seen = serve(sparks, ONE, TWO, fabric_subnet="10.201.0.0/21")
    seen.refusal = refusal
    return seen


def test_a_lone_spark_serves_on_loopback_without_its_connectx(lone):
    assert lone.reply
    assert lone.variables["VLLM_HOST_IP"].startswith("127.")
    assert "NCCL_NET" not in lone.variables
    assert "ConnectX" not in lone.said


def test_a_pair_uses_both_ends_of_one_cable_and_no_address_that_another_host_has(pair):
    assert pair.reply
    assert pair.addresses == {ONE: on(P0, 0, 1), TWO: on(P1, 0, 3)}
    assert pair.variables["NCCL_IB_HCA"] == "=rocep1s0f0,roceP2p1s0f0"
    assert pair.variables["VLLM_HOST_IP"] == "10.200.0.1"


def test_a_triangle_serves_with_routing_by_subnet(triangle):
    assert triangle.reply
    assert triangle.addresses[THREE] == on(P0, 1, 2) | on(P1, 2, 2)
    assert triangle.variables["NCCL_IB_SUBNET_AWARE_ROUTING"] == "1"
    assert len(re.findall(r"^spark-\d .* triangle 200G\+200G ", triangle.status, re.MULTILINE)) == 3


def test_a_pair_that_grows_keeps_its_addresses_and_under_network_manager_its_link(pair, triangle):
    for host in (ONE, TWO):
        assert triangle.addresses[host].items() > pair.addresses[host].items()
    assert "inet 10.200.4.1" in triangle.events
    assert "Deleted" not in triangle.events


def test_a_setting_that_was_left_as_it_was_for_three_is_refused(moved):
    assert "lab has 2 hosts, and sparkfleet_fabric is triangle" in moved.refusal


def test_requests_finish_before_the_addresses_change(moved):
    fabric_step = moved.said.partition("--> Fabric")[2].partition("--> ")[0]
    assert "Letting running requests finish" in fabric_step
    assert moved.reply
    assert moved.addresses == {ONE: on(P0, 0, 1, "10.201"), TWO: on(P1, 0, 2, "10.201")}
