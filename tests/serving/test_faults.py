"""Real hosts under faults. They must behave as those of tests/simulation, which tries far more."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.sandbox.lab import wait_until
from tests.serving.fleet import PAIR, served_fleet

LOCK = "/run/sparkfleet/deploy.lock"


@pytest.fixture(scope="module")
def served(new_module_lab, tmp_path_factory):
    return served_fleet(new_module_lab, tmp_path_factory.mktemp("stacks"))


@pytest.fixture
def fleet(served):
    return served.reset()


def assert_settled(fleet, version):
    states = [fleet.state(host) for host in PAIR]
    assert states == states[:1] * 2
    assert states[0]["trial"] is None
    assert (fleet.version(), fleet.mixed()) == (version, "")


def interrupt_upgrade(fleet, number, fault=None, **settings):
    """Signals the controller once the new ranks are starting. Returns its exit status and its last words."""
    variables = {f"sparkfleet_{name}": value for name, value in settings.items()}
    variables["sparkfleet_engine_env"] = {"STANDIN_FAULT": fault}
    with fleet.lab.start_deploy("deploys/upgrade.py", "-y", variables=variables) as upgrade:
        next(line for line in upgrade.stdout if "The ranks are starting" in line)
        fleet.lab.signal(upgrade, number)
        output, _ = upgrade.communicate()
    return upgrade.returncode, output


def status(fleet, **settings):
    done = fleet.deploy("status", "--json", check=False, stderr=subprocess.PIPE, **settings)
    return json.loads(done.stdout)["clusters"][0]


def test_the_nodes_undo_a_bad_upgrade_whose_controller_is_gone(fleet):
    old = fleet.state()["current"]["token"]
    interrupt_upgrade(fleet, signal.SIGKILL, "hang", stack=fleet.stack("2.0"), start_timeout=4)
    # The engine answers before the watchdog has warmed it up, and until then status calls it starting.
    wait_until(lambda: (seen := fleet.watch())["token"] == old and seen["phase"] == "serving")
    assert fleet.version() == "1.0"
    story = "failed and was undone: no completion within sparkfleet_start_timeout"
    found = status(fleet)
    assert story in found["last_switch"]
    assert found["endpoint"]["healthy"], found["endpoint"]["message"]

    pids = fleet.pids()
    assert story in fleet.deploy("serve").stdout
    assert fleet.pids() == pids
    assert_settled(fleet, "1.0")


def test_ctrl_c_exits_non_zero_and_rollback_undoes_the_trial(fleet):
    code, output = interrupt_upgrade(fleet, signal.SIGINT, "hang")
    assert (code, "Traceback" in output) == (130, False)
    fleet.deploy("rollback")
    assert_settled(fleet, "1.0")


def test_a_damaged_state_is_named_and_mended_and_healing_goes_on_meanwhile(fleet):
    fleet.lab.on("spark-1", f"truncate --size=100 {fleet.root}/state.json")
    fleet.lab.on("spark-1", "systemctl restart sparkfleet-watch")
    pids = fleet.pids()
    fleet.lab.on("spark-2", "systemctl kill --signal=KILL sparkfleet-serve")
    fleet.await_restart(pids)
    # Now the other node alone holds it.
    fleet.lab.on("spark-1", f"truncate --size=0 {fleet.root}/state.spare.json")
    found = status(fleet)
    assert found["endpoint"]["healthy"]
    assert f"spark-1: {fleet.root}/state.json is damaged" in found["problems"][0]

    pids = fleet.pids()
    fleet.deploy("serve")
    assert fleet.pids() == pids
    assert_settled(fleet, "1.0")


def test_status_tells_a_busy_engine_from_a_frozen_rank_and_answers_with_a_node_off(fleet):
    fleet.use(hang_timeout=600)
    fleet.deploy("serve")
    with ThreadPoolExecutor() as pool:
        pool.submit(fleet.request, {"max_tokens": 100_000}, timeout=300)
        fleet.await_request()
        busy = status(fleet)
        fleet.lab.on("spark-2", "systemctl kill --signal=STOP sparkfleet-serve")
        hung = status(fleet)
        fleet.lab.host("spark-2").power_off()
        off = status(fleet)
        fleet.lab.on("spark-1", "systemctl kill --signal=KILL sparkfleet-serve")
    assert (busy["ok"], busy["endpoint"]["message"][:5]) == (True, "busy:")
    assert "rank 1 is frozen" in hung["endpoint"]["message"]
    assert [node["values"]["rank"] for node in hung["nodes"]] == ["0 serving", "1 frozen"]
    assert "spark-2 was not reached" in off["endpoint"]["message"]
    assert off["nodes"][1]["values"]["rank"] == "unreachable"


def test_rollback_after_the_hosts_were_reordered_names_the_endpoint_that_serves(fleet):
    ranks = {host: {"sparkfleet_rank": rank} for rank, host in enumerate(reversed(PAIR))}
    served = fleet.lab.deploy("deploys/serve.py", "-y", host_variables=ranks).stdout
    assert "the cluster is stopped first" in served
    assert "8000/v1 on spark-2" in served
    assert "8000/v1 on spark-1" in fleet.lab.deploy("deploys/rollback.py", "-y", host_variables=ranks).stdout
    assert_settled(fleet, "1.0")


def test_another_root_is_refused_while_the_cluster_serves_and_taken_after_a_stop(fleet):
    pids = fleet.pids()
    fleet.use(root="/srv/other")
    refused = fleet.deploy("serve", check=False)
    assert (refused.returncode, "runs from /opt/sparkfleet" in refused.stdout) == (1, True)
    assert "runs from /opt/sparkfleet" in status(fleet)["endpoint"]["message"]
    assert fleet.pids() == pids

    fleet.deploy("stop")
    assert fleet.pids() == [0, 0]
    assert "moves away from /opt/sparkfleet" in fleet.deploy("serve").stdout
    assert "/srv/other/releases" in fleet.lab.on("spark-2", f"cat /proc/{fleet.pids()[1]}/cmdline").stdout
    assert fleet.version() == "1.0"


def test_a_cable_pulled_during_an_upload_ends_the_deploy(fleet):
    env = {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = fleet.lab.deploy("tests/serving/cut_upload.py", "-y", env=env, check=False, timeout=90)
    fleet.lab.restore("spark-2")
    assert (run.returncode, "Traceback" in run.stdout) == (1, False)
    assert "spark-2: no answer for 4 s" in run.stdout
    # A node that was cut off learns only later that its controller has gone.
    fleet.lab.on("spark-2", "flock", "--timeout=150", LOCK, "true")
    fleet.deploy("upgrade")
    assert_settled(fleet, "1.0")


def test_a_second_deploy_is_refused_until_the_first_one_is_found_dead(fleet):
    fleet.use(stack=fleet.stack("2.0"))
    with fleet.lab.start_deploy("deploys/upgrade.py") as first:
        try:
            next(line for line in first.stdout if line.startswith("Cost:"))
            refused = fleet.deploy("stop", check=False)
            assert refused.returncode == 1
            assert "another deploy holds the lock" in refused.stdout
            assert "deploys/upgrade.py" in refused.stdout
            assert "serving restarts" in fleet.deploy("upgrade", "--dry").stdout
            # As if its machine had lost power a while ago, and two clocks had been set back since.
            fleet.lab.signal(first, signal.SIGSTOP)
            for host, sign in zip(PAIR, "-+", strict=True):
                fleet.lab.on(host, "touch", f"--date={sign}5 minutes", LOCK)
            fleet.deploy("upgrade")
        finally:
            fleet.lab.signal(first, signal.SIGKILL)
    assert_settled(fleet, "2.0")


def test_the_stand_in_notices_a_rank_of_another_launch(fleet):
    fleet.lab.on("spark-2", "bash", "-c", "echo stranger > /dev/tcp/10.78.0.11/29501")
    assert wait_until(fleet.mixed).startswith("stranger met 1.0")
