"""What one host sets for itself holds on that host, and on no other."""

from types import SimpleNamespace

import pytest

from sparkfleet.cluster.launch import launch_of, policy_of
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.checks import unit
from sparkfleet_runtime.node.fabric import addresses, connectx, environment
from sparkfleet_runtime.node.serving import firewall, launch, network
from tests.plugin.launches import ADDRESSES, LAYOUT, gb10_launch, gb10_run


def run_with(hosts, **settings):
    run = gb10_run([SimpleNamespace(name=name) for name in ADDRESSES])
    run.clusters[0].members.update(dict.fromkeys(hosts, Settings(**settings)))
    return run, run.clusters[0]


@pytest.fixture
def without_connectx(monkeypatch):
    interface = {"name": "eth0", "addresses": [f"{address}/24" for address in ADDRESSES.values()]}
    monkeypatch.setattr(addresses, "interfaces", lambda: [interface])
    monkeypatch.setattr(connectx, "ports", lambda _: [])
    monkeypatch.setattr(environment, "WAIT_SECONDS", -1)


def test_hosts_that_agree_store_what_the_last_release_did():
    assert "by_rank" not in gb10_launch(cuda_home="/opt/cuda", skip_checks=["rdma"])
    for hosts, walled in (([], True), (ADDRESSES, False)):
        policy = policy_of(*run_with(hosts, skip_checks=["firewall"]))
        assert (policy["firewall"], "unwalled" in policy) == (walled, False)


@pytest.mark.parametrize("rank", [0, 2])
def test_each_rank_takes_its_own_toolkit(rank, without_connectx):
    run, cluster = run_with(ADDRESSES, skip_checks=["rdma"])
    cluster.members[f"spark-{rank + 1}"] = Settings(cuda_home="/opt/cuda", skip_checks=["rdma"])
    stored = launch_of(run, cluster, "artifact")
    for other in range(4):
        variables = launch.environment(LAYOUT, stored, other)
        assert variables["CUDA_HOME"] == ("/opt/cuda" if other == rank else "/usr/local/cuda")
        assert f":{variables['CUDA_HOME']}/bin:" in variables["PATH"]


def test_only_the_host_that_skips_rdma_starts_without_it(without_connectx):
    stored = launch_of(*run_with(["spark-2"], skip_checks=["rdma"]), "artifact")
    assert launch.environment(LAYOUT, stored, 1)["VLLM_HOST_IP"] == ADDRESSES["spark-2"]
    for rank in (0, 2, 3):
        with pytest.raises(SparkfleetError, match="without a link"):
            launch.environment(LAYOUT, stored, rank)


@pytest.mark.parametrize(("skipping", "expected"), [("spark-1", "unload"), ("spark-2", "load")])
def test_only_the_host_that_skips_the_firewall_goes_without(skipping, expected, monkeypatch):
    run, cluster = run_with([skipping], skip_checks=["firewall"])
    monkeypatch.setattr(network, "is_own", lambda address: address == ADDRESSES["spark-1"])
    done = []
    monkeypatch.setattr(firewall, "load", lambda *_: done.append("load"))
    monkeypatch.setattr(firewall, "unload", lambda: done.append("unload"))
    unit.ensure_firewall(LAYOUT, launch_of(run, cluster, "artifact"), policy_of(run, cluster))
    assert done == [expected]
