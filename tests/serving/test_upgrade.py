"""Upgrades, rollbacks and healing. Each test starts from version 1.0, which is all that has served."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparkfleet.packages.index import UV
from tests.sandbox.lab import wait_until
from tests.serving.fleet import PAIR, served_fleet


@pytest.fixture(scope="module")
def served(new_module_lab, tmp_path_factory):
    return served_fleet(new_module_lab, tmp_path_factory.mktemp("stacks"))


@pytest.fixture
def fleet(served):
    yield served.reset()
    assert not served.mixed()


def test_there_is_nothing_to_roll_back_to_at_first(fleet):
    refused = fleet.deploy("rollback", check=False)
    assert (refused.returncode, "nothing to go back to" in refused.stdout) == (1, True)


def test_part_of_a_cluster_is_staged_but_not_switched(fleet):
    pids = fleet.pids()
    refused = fleet.deploy("upgrade", "--limit", "spark-2", stack=fleet.stack("2.0"), check=False)
    assert (refused.returncode, "without --limit" in refused.stdout) == (1, True)
    assert [len(fleet.lab.on(host, "ls /opt/sparkfleet/releases").stdout.split()) for host in PAIR] == [1, 2]
    assert fleet.pids() == pids
    assert fleet.deploy("upgrade", "--limit", "spark-9", check=False).returncode != 0


def test_an_upgrade_lets_a_running_request_finish(fleet):
    fleet.use(stack=fleet.stack("2.0"))
    fleet.deploy("patch")
    with ThreadPoolExecutor() as pool, fleet.lab.start_deploy("deploys/upgrade.py") as upgrade:
        next(line for line in upgrade.stdout if line.startswith("Cost:"))
        running = pool.submit(fleet.request, {"max_tokens": 400}, timeout=120)
        fleet.await_request()
        output, _ = upgrade.communicate("\n")
    assert upgrade.returncode == 0, output
    assert running.result()["choices"][0]["text"] == "1.0"
    assert fleet.version() == "2.0"


@pytest.mark.parametrize(
    ("fault", "settings", "messages"),
    [
        ("crash", {}, ["rank 1 exited with status 1", "spark-2's log:", "the stand-in was told to crash"]),
        ("hang", {"start_timeout": 4}, ["no completion within sparkfleet_start_timeout"]),
        ("wrong", {}, ["a logprob moved by 2.8"]),
    ],
)
def test_a_bad_release_is_undone(fleet, fault, settings, messages):
    before = fleet.state()
    failed = fleet.deploy("upgrade", engine_env={"STANDIN_FAULT": fault}, check=False, **settings)
    assert failed.returncode == 1
    for message in [*messages, "which serves again"]:
        assert message in failed.stdout
    aside = {"serial": 0, "sha256": "", "history": []}
    assert [fleet.state(host) | aside for host in PAIR] == [before | aside] * 2
    assert fleet.version() == "1.0"


def test_the_tolerance_follows_the_old_releases_own_noise(fleet):
    noisy = fleet.deploy("upgrade", engine_env={"STANDIN_NOISE": "1"}).stdout
    assert "(allowed: 0.25). The old launch's own noise was 0" in noisy
    assert "Not proved, since the model is too small to know the answers: known answers; a needle" in noisy
    # test_a_bad_release_is_undone has the same fault refused after a quiet release.
    moved = fleet.deploy("upgrade", engine_env={"STANDIN_FAULT": "wrong"}).stdout
    assert "within 2.8 of those before (allowed: 3). The old launch's own noise was 1" in moved


def test_rollback_needs_no_source_and_nothing_returns_to_what_it_left_without_being_told_to(fleet):
    fleet.deploy("upgrade", stack=fleet.stack("2.0"))
    fleet.use(stack=fleet.stack("3.0"), served_name="newer", keep=0)
    fleet.deploy("upgrade")
    state = fleet.state()
    kept = sorted(state[which]["release"] for which in ("current", "previous"))
    assert fleet.lab.on("spark-2", "ls /opt/sparkfleet/releases").stdout.split() == kept
    engine = f"/opt/sparkfleet/releases/{state['previous']['release']}/venv/lib/*/*/vllm/__init__.py"
    fleet.lab.on("spark-1", f"echo 'raise SystemExit(3)' | tee -a {engine}")
    said = fleet.deploy("rollback", model="/no/such/model", wheelhouse="/no/such/wheels").stdout
    assert "spark-1: restore what was edited" in said
    assert (fleet.version(), fleet.state()["current"]["served_name"]) == ("2.0", "glm-5.3-flash")
    fleet.use(stack=fleet.stack("2.0"), served_name="glm-5.3-flash")

    pids, left = fleet.pids(), fleet.state()["previous"]["release"]
    for name in ("rollback", "serve"):
        refused = fleet.deploy(name, stack=fleet.stack("3.0"), check=False)
        assert refused.returncode == 1
        assert f"from vllm 3.0 (release {left})" in refused.stdout
        assert "--data sparkfleet_release_retry=true" in refused.stdout
    assert fleet.pids() == pids
    fleet.deploy("serve", "--data", "sparkfleet_release_retry=true", stack=fleet.stack("3.0"))
    assert (fleet.version(), fleet.state()["abandoned"]) == ("3.0", [])
    fleet.deploy("rollback")
    fleet.deploy("stop")
    fleet.deploy("rollback")
    assert fleet.version() == "2.0"


def test_a_release_that_serves_is_built_again_beside_itself(fleet):
    release = f"/opt/sparkfleet/releases/{fleet.state()['current']['release']}"
    fleet.lab.on("spark-2", f"rm {release}/release.json")
    pids = fleet.pids()
    fleet.lab.on("spark-2", "mv /opt/sparkfleet/builds/uv-0* /opt/sparkfleet/builds/away")
    fleet.lab.on("spark-2", f"cp /bin/false /opt/sparkfleet/builds/uv-{UV.version}")
    assert fleet.deploy("serve", check=False).returncode == 1
    assert (fleet.pids(), fleet.lab.on("spark-2", f"ls {release}/venv/bin/vllm").returncode) == (pids, 0)
    fleet.lab.on("spark-2", f"mv /opt/sparkfleet/builds/away /opt/sparkfleet/builds/uv-{UV.version}")
    fleet.deploy("serve")
    assert fleet.version() == "1.0"
    assert not set(fleet.pids()) & set(pids)


def test_a_hung_rank_restarts_both(fleet):
    """test_members.py kills one."""
    pids = fleet.pids()
    fleet.lab.on("spark-2", "systemctl kill --signal=STOP sparkfleet-serve")
    fleet.await_restart(pids)
    assert "hung, and rank 1 is frozen" in fleet.watch()["reason"]
    assert fleet.version() == "1.0"


def test_a_long_request_and_a_compiler_are_no_hang(fleet):
    pids = fleet.pids()
    assert fleet.request({"max_tokens": 1100}, timeout=120)  # longer than the hang_timeout of 10 s
    fleet.lab.on("spark-2", "cp /bin/sleep /run/ptxas && systemctl kill --signal=STOP sparkfleet-serve")
    fleet.lab.on("spark-2", "runuser -u sparkfleet -- /run/ptxas 12")
    fleet.lab.on("spark-2", "systemctl kill --signal=CONT sparkfleet-serve")
    assert (fleet.version(), fleet.pids()) == ("1.0", pids)


def test_it_serves_again_after_a_reboot(fleet):
    tickets = set(fleet.watch()["tickets"])
    fleet.lab.reboot(*PAIR)
    wait_until(
        lambda: (seen := fleet.watch()).get("phase") == "serving" and not tickets & set(seen["tickets"]), 90
    )
    assert fleet.version() == "1.0"


def test_after_repeated_failures_it_stays_down_and_says_why(fleet):
    fleet.deploy("serve", max_restarts=1)
    module = f"/opt/sparkfleet/releases/{fleet.state()['current']['release']}/venv/bin/vllm"
    fleet.lab.on("spark-2", f"mv {module} {module}.away && systemctl kill --signal=KILL sparkfleet-serve")
    wait_until(lambda: fleet.watch()["phase"] == "down")
    wait_until(lambda: fleet.pids() == [0, 0])
    fleet.lab.on("spark-2", f"mv {module}.away {module}")
    time.sleep(2)
    status = fleet.deploy("status", max_restarts=1, check=False)
    assert status.returncode == 1
    for message in ("gave up", "rank 1 exited with status 1", "spark-2's log:", "bin/vllm is not as it was"):
        assert message in status.stdout
    fleet.deploy("serve")
    assert fleet.version() == "1.0"
