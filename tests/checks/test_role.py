"""The checks in real deploys, on stand-ins."""

import copy
import signal
import time
from types import SimpleNamespace

import pytest

from tests.checks.fleet import ROOT, checked_fleet
from tests.sandbox.lab import wait_until
from tests.serving.fleet import PAIR

ALL = ["backend", "all-reduce", "engine"]


@pytest.fixture(scope="module")
def built(new_module_lab, tmp_path_factory):
    """Hosts with a release that has had no check, and no model."""
    fleet = checked_fleet(new_module_lab, tmp_path_factory.mktemp("stack"))
    planned = fleet.deploy("provision", "--dry", model=None, skip_checks=["all-reduce"]).stdout
    fleet.deploy("provision", model=None, skip_checks=ALL)
    ran = [fleet.ran(host) for host in PAIR]
    return SimpleNamespace(fleet=fleet, planned=planned, ran=ran, baseline=fleet.save())


@pytest.fixture(scope="module")
def served(built):
    """They have passed the checks and serve, though the first backend is wrong on spark-2."""
    fleet = built.fleet.reset(built.baseline)
    fleet.fault("spark-2", "fused")
    fleet.deploy("serve")
    runs = [fleet.runs(host) for host in PAIR]
    return SimpleNamespace(runs=runs, baseline=fleet.save())


@pytest.fixture
def unchecked(built):
    return built.fleet.reset(built.baseline)


@pytest.fixture
def fleet(built, served):
    return built.fleet.reset(served.baseline)


@pytest.fixture
def leave_free(fleet):
    """Sets how many GiB seem available on spark-1."""

    def leave_free(gib):
        edit = f"s/^MemAvailable:.*/MemAvailable: {gib << 20} kB/"
        fleet.lab.on("spark-1", f"sed '{edit}' /run/real 1<> /run/memory")

    # Units have mount namespaces of their own, but one that starts later inherits this.
    fleet.lab.on(
        "spark-1", "cat /proc/meminfo | tee /run/real > /run/memory; mount --bind /run/memory /proc/meminfo"
    )
    yield leave_free
    fleet.lab.on("spark-1", "umount --lazy /proc/meminfo")


def test_a_dry_run_plans_them_and_a_skipped_one_never_runs(built):
    assert [check for check in ALL if f"[check: {check}]" in built.planned] == ["backend", "engine"]
    assert built.ran == [[], []]


def test_a_failure_names_its_node_and_cause_and_stops_before_the_copy(unchecked):
    fleet = unchecked
    fleet.fault("spark-2", "fused", "exllamav3", "linear", "reference")
    failed = fleet.deploy("serve", check=False)
    assert failed.returncode == 1
    assert "spark-2: fused is wrong; exllamav3 is wrong" in failed.stdout
    assert "add backend to sparkfleet_skip_checks" in failed.stdout

    fleet.fault("spark-2", "fused", "no-route")
    failed = fleet.deploy("serve", check=False).stdout
    assert "on spark-2: the experts run on exllamav3: fused is wrong" in failed
    assert "fails the check all-reduce" in failed and "spark-2: it exited with status 1" in failed
    assert "NCCL WARN ibv_modify_qp failed" in failed

    fleet.fault("spark-2", "no-ninja")
    failed = fleet.deploy("serve", check=False).stdout
    assert "spark-2: vLLM exited with status 1" in failed and "FileNotFoundError: no ninja" in failed

    fleet.fault("spark-2", "hold-engine")
    assert "no result in 3 s" in fleet.deploy("serve", check=False, start_timeout=3).stdout
    assert fleet.ran() == ["backend", "backend", "all-reduce", "all-reduce", "engine", "engine"]
    assert fleet.checking() == []
    assert fleet.lab.on("spark-1", "find", ROOT, "-name", "*.safetensors").stdout == ""


def test_strangers_reach_no_port_and_a_killed_controller_leaves_nothing(unchecked):
    fleet = unchecked
    fleet.fault("spark-1", "hold-engine")
    with fleet.lab.start_deploy("deploys/provision.py", "-y") as deploy:
        wait_until(lambda: fleet.reaches("spark-1", 40404))
        assert not fleet.reaches("controller", 40404)
        fleet.lab.signal(deploy, signal.SIGKILL)
    wait_until(lambda: not fleet.checking())
    fleet.fault("spark-1")
    fleet.forget_runs()
    fleet.deploy("provision")
    assert fleet.ran() == ["engine"]


def test_they_run_as_the_service_and_each_rank_takes_its_own_backend(fleet, served):
    assert [run["name"] for run in served.runs[0]] == [*ALL, "serve"]
    check, service = copy.deepcopy(served.runs[0][-2:])
    assert check["uid"] != 0
    assert check["env"].pop("SPARKFLEET_DRAIN_FILE") != service["env"].pop("SPARKFLEET_DRAIN_FILE")
    assert [check[part] for part in ("uid", "limits", "env")] == [
        service[p] for p in ("uid", "limits", "env")
    ]
    variables = [runs[-1]["env"] for runs in served.runs]
    assert [found["SPARKFLEET_BACKEND"] for found in variables] == ["fused", "exllamav3"]
    assert [found.get("SPARKFLEET_TUNING") for found in variables] == ["for spark-1", None]

    assert "No changes." in fleet.deploy("serve").stdout
    status = fleet.deploy("status").stdout
    assert "experts on spark-2: fused is wrong; exllamav3 is right" in status
    assert fleet.ran() == []


def test_beside_a_serving_model_they_leave_it_alone(fleet):
    pids = fleet.pids()
    fleet.fault("spark-1", "hold-engine")
    variables = {"sparkfleet_engine_args": "--dtype float16 --chat-template /etc/template"}
    with fleet.lab.start_deploy("deploys/provision.py", "-y", variables=variables) as deploy:
        wait_until(lambda: fleet.reaches("spark-1", 40404))
        assert not fleet.reaches("controller", 40404)
        assert fleet.version() == "1.0"
        fleet.fault("spark-1")
        assert "engine passed" in deploy.communicate()[0]
    (run,) = fleet.runs()
    assert "float16" in run["argv"] and "/etc/template" not in run["argv"]
    assert not {"--port=8000", "--master-port=29501"} & set(run["argv"])
    assert (fleet.pids(), fleet.version()) == (pids, "1.0")
    assert "meta skuid" in fleet.lab.on("spark-1", "nft list table inet sparkfleet").stdout


def test_wrong_flags_are_named_before_any_rank_stops(fleet):
    pids = fleet.pids()
    pasted = "vllm serve $MODEL \\\r\n  --fork-depth 3 \\  # a fork's own\r\n  -tp 2"
    # The stamp of `engine` does not depend on these two.
    for skipped in ([], ["engine"]):
        wrong = f"{pasted} --max-modle-len 9 --chat-templat-x"
        failed = fleet.deploy("upgrade", engine_args=wrong, skip_checks=skipped, check=False)
        assert failed.returncode == 1
        assert "arguments: --max-modle-len 9" in failed.stdout and "--chat-templat-x" in failed.stdout
        assert "--fork-depth" not in failed.stdout.partition("fails the check flags")[2]
    assert "flags passed on spark-1" in fleet.deploy("provision", engine_args=pasted).stdout
    assert (fleet.pids(), fleet.version(), fleet.ran()) == (pids, "1.0", [])


def test_beside_a_serving_model_they_run_only_while_memory_allows(fleet, leave_free):
    fleet.use(engine_env={"NEW": "1"}, skip_checks=["memory"])
    leave_free(3)
    said = fleet.deploy("provision").stdout
    assert (
        "engine is put off: on spark-1 it needs 5.0 GiB beside the serving model, and 3.0 GiB are free"
        in said
    )
    assert "flags passed on spark-1" in said
    assert fleet.ran() == ["backend", "all-reduce"]

    leave_free(9)
    fleet.fault("spark-1", "hold-engine")
    with fleet.lab.start_deploy("deploys/provision.py", "-y") as deploy:
        wait_until(lambda: fleet.reaches("spark-1", 40404))
        leave_free(0)
        assert "engine is put off: on spark-1 memory ran short" in deploy.communicate()[0]
    assert (deploy.returncode, fleet.checking(), fleet.version()) == (0, [], "1.0")

    fleet.fault("spark-1")
    fleet.deploy("stop")
    assert "engine passed" in fleet.deploy("provision").stdout


def test_with_no_room_beside_the_model_the_check_runs_after_the_drain(fleet, leave_free):
    fleet.use(engine_env={"NEW": "1"}, skip_checks=["memory"])
    leave_free(3)
    planned = fleet.deploy("upgrade", "--dry").stdout
    assert "It runs in the next switch, after the drain" in planned
    assert "drain, check engine, then switch to new settings" in planned

    before = fleet.state()["current"]
    fleet.fault("spark-2", "no-ninja")
    failed = fleet.deploy("upgrade", check=False)
    assert failed.returncode == 1
    assert "fails the check engine, after the drain" in failed.stdout and "no ninja" in failed.stdout
    assert "which serves again" in failed.stdout
    assert (fleet.state()["current"], fleet.version()) == (before, "1.0")

    # What fails only with a speed-up is left out, as it is beside the model.
    fleet.fault("spark-2", "no-drafting")
    fleet.fault("spark-1", "hold-engine")
    variables = {"sparkfleet_drafter": "mtp", "sparkfleet_dense_bits": 8}
    with fleet.lab.start_deploy("deploys/upgrade.py", "-y", variables=variables) as deploy:
        wait_until(lambda: fleet.reaches("spark-1", 40404))
        assert (fleet.pids(), fleet.reaches("controller", 40404)) == ([0, 0], False)
        fleet.fault("spark-1")
        said = deploy.communicate()[0]
    assert deploy.returncode == 0, said
    assert (fleet.state()["current"]["speedups"], fleet.version()) == (["8 bits"], "1.0")


def test_a_check_gives_way_when_the_nodes_undo_its_trial(fleet, leave_free):
    fleet.use(engine_env={"NEW": "1"}, skip_checks=["memory"])
    leave_free(3)
    fleet.fault("spark-1", "hold-engine")
    with fleet.lab.start_deploy("deploys/upgrade.py", "-y") as deploy:
        wait_until(lambda: fleet.reaches("spark-1", 40404))
        fleet.lab.signal(deploy, signal.SIGSTOP)
        try:
            # The hold would lapse by itself, in two minutes.
            time.sleep(0.5)  # A renewal may be on its way.
            lapse = 's/"deadline": [0-9.]+/"deadline": 0/'
            fleet.lab.on("spark-1", "sed", "-i", "-E", lapse, "/run/sparkfleet/trial.json")
            wait_until(lambda: fleet.version() == "1.0" and not fleet.checking())
        finally:
            fleet.lab.signal(deploy, signal.SIGCONT)
        said = deploy.communicate()[0]
    assert deploy.returncode == 1
    assert "the deploy went away during the early checks" in said
