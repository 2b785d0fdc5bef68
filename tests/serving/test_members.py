"""Growing, shrinking and replacing a node through `serve.py`, on the stand-in engine."""

import pytest

from tests.serving.fleet import HOSTS, PAIR, standin_fleet


@pytest.fixture(scope="module")
def served(new_module_lab, tmp_path_factory):
    """A pair serves. The other two hosts are bare."""
    folder = tmp_path_factory.mktemp("members")
    fleet = standin_fleet(new_module_lab, folder, hosts=4)
    fleet.deploy("serve", hosts=PAIR)
    for host in HOSTS[2:]:
        fleet.lab.install(host, "rsync")
    fleet.save()
    return fleet


@pytest.fixture
def fleet(served):
    yield served.reset()
    assert not served.mixed()


def running(fleet):
    return [host for host, pid in zip(HOSTS, fleet.pids(), strict=True) if pid]


def test_a_pair_grows_to_four_which_heal_and_shrink_to_one(fleet):
    grown = fleet.deploy("serve").stdout
    assert "lab grows from 2 hosts to 4" in grown
    assert "Letting running requests finish" in grown
    assert (running(fleet), fleet.version()) == (list(HOSTS), "1.0")
    assert "No changes." in fleet.deploy("serve").stdout

    pids = fleet.pids()
    fleet.lab.on("spark-3", "systemctl kill --signal=KILL sparkfleet-serve")
    fleet.await_restart(pids)
    assert "rank 2 was ended by signal 9" in fleet.watch()["reason"]

    fleet.members = ["spark-3"]
    shrunk = fleet.deploy("serve").stdout
    assert "lab shrinks from 4 hosts to 1" in shrunk
    assert shrunk.count("has left, and its rank has stopped") == 3
    assert running(fleet) == ["spark-3"]
    assert fleet.request(host="spark-3")
    assert fleet.deploy("status").returncode == 0


def test_a_node_that_still_runs_is_replaced_and_the_new_pair_heals(fleet):
    fleet.members = members = ["spark-1", "spark-4"]
    assert "has left, and its rank has stopped" in fleet.deploy("serve").stdout
    assert (running(fleet), fleet.version()) == (members, "1.0")

    pids = fleet.pids(members)
    fleet.lab.on("spark-4", "systemctl kill --signal=KILL sparkfleet-serve")
    fleet.await_restart(pids, hosts=members)
    assert (running(fleet), fleet.version()) == (members, "1.0")


def test_a_growth_that_fails_goes_back_to_the_pair(fleet):
    before = fleet.state()["current"]
    failed = fleet.deploy("serve", engine_env={"STANDIN_FAULT": "crash"}, check=False)
    assert failed.returncode == 1
    assert "spark-4's log:" in failed.stdout
    assert "which serves again" in failed.stdout
    assert (running(fleet), fleet.state()["current"]) == (list(PAIR), before)
    assert "No changes." in fleet.deploy("serve", hosts=PAIR).stdout


def test_a_slip_in_a_clusters_name_shows_in_the_plan(fleet):
    split = {"spark-2": {"sparkfleet_cluster": "lba"}}
    planned = fleet.lab.deploy("deploys/serve.py", "--dry", hosts=PAIR, host_variables=split).stdout
    assert "lab shrinks from 2 hosts to 1" in planned
