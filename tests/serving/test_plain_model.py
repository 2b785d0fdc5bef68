"""A model without EXL3 experts through the deploys, on the stand-in engine."""

import pytest

from sparkfleet.synth import synthesize
from tests.artifact.plain import SHARDS, write_huge, write_plain
from tests.artifact.support import SMALL
from tests.serving.fleet import standin_fleet, standin_stack


@pytest.fixture(scope="module")
def served(new_module_lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    fleet = standin_fleet(new_module_lab, folder)
    fleet.glm = fleet.lab.variables["sparkfleet_model"]
    fleet.use(model=str(write_plain(folder / "llama")))
    fleet.first = fleet.deploy("serve").stdout
    fleet.save()
    return fleet


@pytest.fixture
def fleet(served):
    return served.reset()


def without_its_experts(folder):
    for shard in synthesize(folder, **SMALL).glob("layers/*"):
        shard.unlink()


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda folder: None, "no such folder"),
        (
            lambda folder: write_plain(folder, num_attention_heads=9, num_hidden_layers=1),
            "too few for 2 stages",
        ),
        (lambda folder: write_huge(folder, 8 << 40), "cannot fit"),
        (lambda folder: write_plain(folder, auto_map={"AutoConfig": "own.Own"}), "trust_remote_code"),
        (without_its_experts, "It should hold layer 3 expert"),
    ],
)
def test_a_wrong_model_is_refused_in_the_plan(fleet, tmp_path, write, reason):
    write(tmp_path / "model")
    before = fleet.state()
    refused = fleet.deploy("serve", f"--data=sparkfleet_model={tmp_path}/model", check=False)
    assert refused.returncode == 1
    assert reason in refused.stdout.partition("Nothing was changed")[2]
    assert "Traceback" not in refused.stdout
    assert fleet.state() == before


def test_it_is_upgraded_with_a_proof_and_healed(fleet, tmp_path):
    assert "serves llama at" in fleet.first
    fleet.use(stack=str(standin_stack(tmp_path, fleet.lab.wheelhouse, "2.0")))
    assert "Logprobs are within" in fleet.deploy("upgrade").stdout
    assert fleet.version() == "2.0"

    pids = fleet.pids()
    fleet.lab.on("spark-2", "systemctl kill --signal=KILL sparkfleet-serve")
    fleet.await_restart(pids)
    assert fleet.version() == "2.0"


def test_a_lost_shard_is_drift_and_is_repaired(fleet):
    shard = f"{fleet.root}/artifacts/{fleet.state()['current']['artifact']}/{SHARDS[0]}"
    fleet.lab.on("spark-2", "rm", shard)
    assert fleet.deploy("status", check=False).returncode == 1
    assert f"repair {SHARDS[0]}" in fleet.deploy("serve").stdout
    assert fleet.deploy("status").returncode == 0


def test_going_back_from_glm_brings_the_plain_launch_and_its_curl_line(fleet):
    before = fleet.state()["current"]
    assert "/v1/chat/completions" in fleet.deploy("upgrade", model=fleet.glm).stdout
    assert "sparkfleet_exl3" in fleet.state()["current"]["args"]
    assert "/v1/completions" in fleet.deploy("rollback").stdout
    after = fleet.state()["current"]
    assert (after["args"], after["served_name"]) == (before["args"], "llama")
