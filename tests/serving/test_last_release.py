"""Simulated Sparks that the last release deployed, upgraded with no change to their project.

That release's own code runs, out of git's history. The tests in tests/last_release need no history.
"""

import shutil

import pytest

from sparkfleet_runtime.node.state import launch_part
from tests.last_release import old_code
from tests.sandbox.lab import PROJECT, wait_until
from tests.serving.fleet import HOSTS


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return old_code.unpack(tmp_path_factory.mktemp("last-release"))


@pytest.fixture(scope="module")
def served(project, new_module_lab, tmp_path_factory):
    fleet = old_code.bare_fleet(project, new_module_lab, tmp_path_factory.mktemp("sparks"))
    old_code.serve(fleet)
    fleet.old = fleet.state()["current"]
    fleet.save(stamped=False)
    return fleet


@pytest.fixture
def fleet(served):
    return served.reset()


def command_line(fleet):
    return fleet.lab.on("spark-3", "cat", f"/proc/{fleet.pids()[2]}/cmdline").stdout.split("\0")[:-1]


def test_status_reads_the_cluster_before_any_upgrade(fleet):
    before = fleet.pids()
    status = fleet.deploy("status", check=False)
    assert status.returncode == 1, "this version would build another release, which is drift"
    assert status.stdout.count("vllm 1.0 !") == len(HOSTS), status.stdout
    assert "endpoint: healthy" in status.stdout
    assert "deploys/serve.py would:" in status.stdout
    assert fleet.pids() == before


def test_a_restart_proves_the_old_launch_as_it_is(fleet):
    before = fleet.pids()
    shutil.copy(PROJECT / "deploys/restart.py", fleet.project / "deploys")
    said = fleet.deploy("restart").stdout
    assert "lab runs glm-5.3-flash with vllm 1.0." in said
    assert not set(fleet.pids()) & {0, *before}
    assert (launch_part(fleet.state()["current"]), fleet.state()["previous"]) == (
        launch_part(fleet.old),
        None,
    )


def test_a_stop_migrates_the_state_with_the_agent_and_the_old_launch_can_serve_again(fleet):
    fleet.deploy("stop")
    assert fleet.pids() == [0] * len(HOSTS)
    states = [fleet.state(host) for host in HOSTS]
    assert [(state["format"], state["wanted"]) for state in states] == [(2, "stopped")] * len(HOSTS)
    assert fleet.state()["current"] == fleet.old
    # The last release's watchdog could not have read that.
    wait_until(lambda: [fleet.watch(host)["token"] for host in HOSTS] == [None] * len(HOSTS))

    with pytest.raises(AssertionError, match="Upgrade sparkfleet"):
        old_code.serve(fleet)
    fleet.deploy("serve")
    fleet.deploy("rollback")
    assert fleet.version() == "1.0"
    assert launch_part(fleet.state()["current"]) == launch_part(fleet.old)


def test_a_fast_launch_that_answers_wrongly_fails_its_proof(fleet):
    failed = fleet.deploy("upgrade", engine_env={"STANDIN_FAULT": "wrong"}, check=False)
    assert failed.returncode == 1
    assert "a logprob moved by 2.8 on average" in failed.stdout
    assert "The launch that failed adds drafting and 8 bits" in failed.stdout
    assert "went back to glm-5.3-flash with vllm 1.0, which serves again" in failed.stdout
    assert fleet.state()["current"] == fleet.old


def test_the_upgrade_brings_drafting_and_8_bits_and_passes_its_proof_and_can_be_rolled_back(fleet):
    said = fleet.deploy("upgrade").stdout
    assert "The model's own MTP layer drafts tokens" in said
    assert "to int8 in groups of 64" in said
    assert "The stack holds the prefill chunk at 2048 tokens" in said
    assert "Logprobs are within" in said
    assert "The old launch's own noise was 0" in said, "it is not on record, so it is measured"
    assert {"--speculative-config", "sparkfleet_exl3_int8"} <= set(command_line(fleet))
    assert fleet.state()["previous"] == fleet.old
    assert fleet.deploy("status").stdout.count("  drafting, 8 bits  ") == len(HOSTS)

    fleet.deploy("rollback")
    assert [launch_part(fleet.state(host)["current"]) for host in HOSTS] == [launch_part(fleet.old)] * 4
    words = command_line(fleet)
    assert fleet.old["release"] in words[0]
    assert words[words.index("--headless") + 1 :] == fleet.old["args"]
    assert fleet.version() == "1.0"


def test_it_shrinks_at_once_to_a_pair_and_the_old_watchdogs_stop_their_ranks(fleet):
    said = fleet.deploy("serve", hosts=HOSTS[:2]).stdout
    assert said.count("has left, and its rank has stopped") == 2, said
    assert [bool(pid) for pid in fleet.pids()] == [True, True, False, False]
    assert fleet.version() == "1.0"
