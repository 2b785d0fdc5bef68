"""A rank's environment, from a made-up sysfs."""

import shutil

import pytest

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.fabric import addresses, connectx, environment
from tests.fabric.cables import interface
from tests.spark.host.firmware import PORTS, write_gpu, write_port

P0 = {"enp1s0f0np0": "10.200.0.1", "enP2p1s0f0np0": "10.200.1.1"}
P1 = {"enp1s0f1np1": "10.200.6.1", "enP2p1s0f1np1": "10.200.7.1"}
LAUNCH = {"device": "cuda", "ring": False, "rdma": True, "nccl": None}


@pytest.fixture
def spark(tmp_path, monkeypatch):
    monkeypatch.setattr(connectx, "PCI", tmp_path)
    monkeypatch.setattr(environment, "WAIT_SECONDS", 0)

    def cable(cabled, prefix=24, **options):
        found = [interface("wlP9s9", "192.0.2.11/24", wireless=True)]
        write_gpu(tmp_path)
        for name in PORTS:
            own = [cabled[name]] if cabled.get(name) else []
            write_port(tmp_path, name, addresses=own, active=name in cabled, **options)
            found.append(interface(name, *(f"{a}/{prefix}" for a in own), carrier=name in cabled))
        monkeypatch.setattr(addresses, "interfaces", lambda: found)

    return cable


def variables(address, size=4, **launch):
    peers = [f"10.200.0.{number}" for number in range(2, size + 1)]
    return environment.for_rank(None, LAUNCH | {"addresses": [address, *peers]} | launch, 0)


@pytest.mark.parametrize(
    ("cabled", "gid_index", "devices"),
    [
        (P0, 3, "=rocep1s0f0,roceP2p1s0f0"),
        (P0, 5, "=rocep1s0f0,roceP2p1s0f0"),
        (P1, 4, "=rocep1s0f1,roceP2p1s0f1"),
    ],
)
def test_the_socket_and_the_gid_may_move(spark, cabled, gid_index, devices):
    spark(cabled, gid_index=gid_index)
    name, address = next(iter(cabled.items()))
    found = variables(address)
    assert (found["NCCL_IB_HCA"], found["NCCL_NET"], found["VLLM_HOST_IP"]) == (devices, "IB", address)
    assert (found["GLOO_SOCKET_IFNAME"], found["NCCL_SOCKET_IFNAME"]) == (name, f"={name}")
    assert not {"NCCL_IB_GID_INDEX", "NCCL_ALGO", "LD_PRELOAD"} & found.keys()


def test_devices_may_have_any_name(spark):
    spark({"enp1s0f1np1": "10.200.0.1"}, rdma="mlx5_1")
    assert variables("10.200.0.1")["NCCL_IB_HCA"] == "=mlx5_1"


def test_a_ring_uses_both_sockets_and_the_operator_s_nccl(spark):
    spark(P0 | P1, prefix=30)
    found = variables("192.0.2.11", ring=True, nccl="/opt/libnccl.so.2")
    assert (found["GLOO_SOCKET_IFNAME"], found["NCCL_IB_HCA"].count(",")) == ("wlP9s9", 3)
    assert (found["NCCL_IB_SUBNET_AWARE_ROUTING"], found["NCCL_IB_SUBNET_PREFIX_LEN"]) == ("1", "30")
    assert found["LD_PRELOAD"] == found["VLLM_NCCL_SO_PATH"] == "/opt/libnccl.so.2"


def test_a_triangle_routes_by_subnet_and_may_use_any_algorithm(spark):
    spark(P0 | P1)
    found = variables("192.0.2.11", size=3, ring=True)
    assert (found["NCCL_IB_SUBNET_AWARE_ROUTING"], found["NCCL_NET_PLUGIN"]) == ("1", "none")
    assert found["NCCL_IB_HCA"].count(",") == 3
    assert "NCCL_ALGO" not in found


def test_a_pair_uses_only_the_cable_on_which_it_meets(spark):
    spark(P0 | P1)
    assert variables("10.200.6.1", size=2)["NCCL_IB_HCA"] == "=rocep1s0f1,roceP2p1s0f1"


@pytest.mark.parametrize(
    ("cabled", "ring", "words"),
    [
        ({}, False, "every ConnectX socket is without a link"),
        (P0, True, "a ConnectX socket is without a link"),
        (dict.fromkeys(P1), False, "has no address. Run deploys/serve.py"),
    ],
)
def test_a_rank_does_not_start_without_its_links(spark, cabled, ring, words):
    spark(cabled)
    with pytest.raises(SparkfleetError, match=words):
        variables("192.0.2.11", ring=ring)


def test_only_a_roce_v2_gid_of_the_port_s_address_counts(spark, tmp_path):
    spark(P0)
    (tmp_path / "0000:01:00.0/infiniband/rocep1s0f0/ports/1/gid_attrs/types/3").unlink()
    with pytest.raises(SparkfleetError, match="enp1s0f0np0 has no RoCE v2 GID"):
        variables("10.200.0.1")


def test_with_the_check_skipped_nccl_finds_its_own_way(spark, tmp_path):
    spark(P0)
    for device in tmp_path.glob("*/infiniband"):
        shutil.rmtree(device)
    assert not {"NCCL_NET", "NCCL_IB_HCA"} & variables("10.200.0.1", rdma=False).keys()


@pytest.mark.parametrize("cabled", [{}, P0])
def test_a_lone_rank_needs_no_cable_and_uses_none(spark, cabled):
    spark(cabled)
    found = variables("127.83.1.2", size=1)
    assert (found["VLLM_HOST_IP"], found["GLOO_SOCKET_IFNAME"]) == ("127.83.1.2", "lo")
    assert not {"NCCL_NET", "NCCL_IB_HCA"} & found.keys()


def test_a_lone_host_s_address_is_no_other_host_s(tmp_path, monkeypatch):
    monkeypatch.setattr(addresses, "MACHINE_ID", tmp_path / "machine-id")
    addresses.MACHINE_ID.write_text("a" * 32)
    address = addresses.lone_address(None)
    assert addresses.is_own(address)
    addresses.MACHINE_ID.write_text("b" * 32)
    assert not addresses.is_own(address)
