"""What an owner reads, from the first deploy to an upgrade, on two sandbox hosts."""

import json
import subprocess

import pytest

from tests.serving.fleet import standin_fleet, standin_stack
from tests.sources.tiny import diff_patch

pytestmark = [pytest.mark.sandbox, pytest.mark.slow]


def last_line(said):
    return said.strip().splitlines()[-1]


def test_plans_name_what_changes_and_what_it_costs(new_lab, tmp_path):
    fleet = standin_fleet(new_lab, tmp_path, hosts=2)
    first = fleet.deploy("serve").stdout
    assert "verify and complete the model small-model" in first
    assert "lab runs 2 tensor-parallel ranks" in first
    assert "a build on 2 hosts" in first
    assert "] Success" not in first and "Grand total" not in first

    for again in (
        fleet.deploy("serve"),
        fleet.deploy("serve", "--dry", ask=""),
        fleet.deploy("serve", ask=""),
    ):
        assert len(again.stdout.splitlines()) <= 30
        assert "No changes." in again.stdout and "/v1" in again.stdout
        assert "tensor-parallel" not in again.stdout and "flags passed" not in again.stdout

    (tmp_path / "2.0").mkdir()
    patch = diff_patch(tmp_path / "2.0", "vllm", {"vllm/tuning.py": ("BLOCK = 64\n", "BLOCK = 128\n")})
    fleet.use(stack=str(standin_stack(tmp_path, fleet.lab.wheelhouse, "2.0", tables=patch)))
    plan = fleet.deploy("upgrade", "--dry").stdout
    release = plan.partition("Release\n")[2].partition("Checks\n")[0]
    assert "spark-1, spark-2: vllm 1.0 -> 2.0\n" in release
    assert "change.diff, which is new" in release
    assert "plugin and kernels" not in release and "locked packages" not in release
    assert "tensor-parallel" not in plan
    assert last_line(plan) == "Cost: a build on 2 hosts; a restart of serving."

    staging = fleet.deploy("patch", "--dry", "--json", stderr=subprocess.PIPE)
    assert "Cost: a build on 2 hosts. Whatever serves goes on serving." in staging.stderr
    cost = json.loads(staging.stdout)["sparkfleet"]["deploys"][0]["cost"]
    assert (cost["build"], cost["restart"]) == (["spark-1", "spark-2"], [])
