"""restart.py and the history, through the real deploys."""

import json
import subprocess

from tests.serving.fleet import standin_fleet, standin_stack


def test_a_restart_needs_no_sound_lab_and_leaves_the_rollback_and_a_history(new_lab, tmp_path):
    fleet = standin_fleet(new_lab, tmp_path)
    fleet.deploy("serve")
    fleet.use(stack=str(standin_stack(tmp_path, fleet.lab.wheelhouse, "2.0")), served_name="second")
    upgraded = fleet.deploy("upgrade").stdout
    assert "switch to vllm 2.0, or back if it fails" in upgraded
    assert "vllm 1.0 -> 2.0\n      sparkfleet_served_name: glm-5.3-flash -> second\n" in upgraded
    pids = fleet.pids()

    refused = fleet.deploy("restart", "--limit", "spark-2", check=False)
    assert (refused.returncode, "Run again without --limit" in refused.stdout) == (1, True)
    assert fleet.pids() == pids

    said = fleet.deploy("restart", stack="/no/such/stack.toml", served_name="third", root="/opt/other").stdout
    assert "lab runs small-model with vllm 2.0." in said
    assert "lab serves second at" in said
    assert not set(fleet.pids()) & {0, *pids}

    assert "go back to small-model with vllm 1.0" in fleet.deploy("rollback").stdout
    assert fleet.version() == "1.0"

    printed = fleet.deploy("status", "--json", check=False, stderr=subprocess.PIPE).stdout
    [cluster] = json.loads(printed)["clusters"]
    assert [entry["cause"] for entry in cluster["history"]] == [
        "first start",
        "upgrade",
        "restart",
        "rollback",
    ]
    assert cluster["launch"]["versions"] == {"vllm": "1.0"}
    assert cluster["nodes"][0]["names"] == {"release": "vllm 1.0", "artifact": "small-model"}
    assert cluster["nodes"][0]["values"]["release"] == fleet.state()["current"]["release"]
