"""status.py, on two pairs."""

import json
import subprocess

import pytest

from tests.serving.fleet import HOSTS, PAIR, standin_fleet, standin_stack
from tests.site.project import SECRET, Project
from tests.sources.tiny import diff_patch

SECOND = HOSTS[2:]
TUNING = {"vllm/tuning.py": ("BLOCK = 64\n", "BLOCK = 128\n")}


@pytest.fixture(scope="module")
def served(new_module_lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks")
    fleet = standin_fleet(new_module_lab, folder, hosts=4)
    fleet.clusters = {host: {"sparkfleet_cluster": "lab2"} for host in SECOND}
    (folder / "2.0").mkdir()
    patch = diff_patch(folder / "2.0", "vllm", TUNING)
    fleet.use(stack=str(standin_stack(folder, fleet.lab.wheelhouse, "2.0", tables=patch)))
    fleet.deploy("serve")
    fleet.save()
    return fleet


@pytest.fixture
def fleet(served):
    return served.reset()


@pytest.fixture
def vault(fleet):
    path = fleet.lab.folder / "group_vars/sparks.yml"
    path.parent.mkdir(exist_ok=True)
    yield path
    path.unlink(missing_ok=True)


def status(fleet, **settings):
    done = fleet.deploy("status", "--json", check=False, stderr=subprocess.PIPE, **settings)
    found = json.loads(done.stdout)
    assert done.returncode == (0 if found["ok"] else 1)
    return found


def marked(found):
    nodes = (node for cluster in found["clusters"] for node in cluster["nodes"])
    return {node["name"]: node["marked"] for node in nodes if node["marked"]}


def test_a_healthy_fleet_is_one_table_and_a_timed_completion(fleet):
    text = fleet.deploy("status").stdout
    rows = [line for line in text.splitlines() if line.startswith("spark-")]
    assert [row.split()[0] for row in rows] == list(HOSTS)
    assert all("1 applied" in row and "serving" in row and "!" not in row for row in rows)
    assert text.count("endpoint: healthy. First token after") == 2
    assert all(cluster["endpoint"]["tokens_per_second"] for cluster in status(fleet)["clusters"])


def test_a_hand_edited_patch_is_drift_that_serve_repairs(fleet):
    tuning = "/opt/sparkfleet/releases/*/venv/lib/*/site-packages/vllm/tuning.py"
    fleet.lab.on("spark-2", f"sed -i s/128/999/ {tuning}")
    pids, others = fleet.pids(PAIR), fleet.pids(SECOND)
    found = status(fleet)
    assert marked(found) == {"spark-2": ["patches"]}
    assert [cluster["ok"] for cluster in found["clusters"]] == [False, True]
    assert "vllm/tuning.py" in found["clusters"][0]["nodes"][1]["details"]["patches"]
    assert (fleet.pids(PAIR), fleet.lab.on("spark-2", f"cat {tuning}").stdout) == (pids, "BLOCK = 999\n")
    fleet.deploy("serve")
    assert fleet.lab.on("spark-2", f"cat {tuning}").stdout == "BLOCK = 128\n"
    assert not set(fleet.pids(PAIR)) & set(pids)
    assert fleet.pids(SECOND) == others
    assert status(fleet)["ok"]


def test_a_plan_shows_in_full_only_the_patches_that_are_new_or_dropped(fleet, tmp_path):
    folder = tmp_path / "3.0"
    folder.mkdir()
    added = diff_patch(folder, "vllm", {"vllm/extra.py": ("", "EXTRA = 1\n")}, name="extra.diff")
    tables = diff_patch(folder, "vllm", TUNING) + added
    more = str(standin_stack(tmp_path, fleet.lab.wheelhouse, "3.0", tables=tables))
    plan = fleet.deploy("upgrade", "--dry", stack=more).stdout
    assert (plan.count("+EXTRA = 1"), plan.count("+BLOCK = 128")) == (1, 0)
    assert "change.diff" not in plan
    assert "vllm 2.0 -> 3.0\n      patch added: extra.diff\n" in plan
    drift = "\n".join(status(fleet, stack=more)["clusters"][0]["drift"])
    assert "extra.diff, which is new" in drift and "change.diff" not in drift

    # The lab no longer has the dropped patch's file.
    (folder / "change.diff").unlink()
    fleet.use(stack=str(standin_stack(tmp_path, fleet.lab.wheelhouse, "3.0", tables=added)))
    limit = [f"--limit={host}" for host in PAIR]

    def release_step():
        done = fleet.deploy("patch", "--dry", "--json", *limit, stderr=subprocess.PIPE)
        [deploy] = json.loads(done.stdout)["sparkfleet"]["deploys"]
        return next(step for step in deploy["steps"] if step["name"] == "Release")

    *_, new, dropped = release_step()["changes"]
    assert "+EXTRA = 1" in new["diff"]
    assert dropped["summary"].startswith("drop change.diff") and "+BLOCK = 128" in dropped["diff"]

    # Once it is staged there is nothing left to do, and it is still new to the release that serves.
    fleet.deploy("patch", *limit)
    staged = release_step()
    assert staged["changes"] == []
    *_, new, dropped = staged["notes"]
    assert ["+EXTRA = 1" in new, "+BLOCK = 128" in dropped] == [True, True]
    assert "+BLOCK = 128" in fleet.deploy("serve", "--dry", *limit).stdout


def test_a_changed_setting_is_drift(fleet):
    found = status(fleet, served_name="other")
    assert not found["ok"]
    assert "serving restarts" in found["clusters"][0]["drift"][0]


def test_an_upgrade_stops_at_the_first_cluster_that_fails(fleet):
    others = fleet.pids(SECOND)
    failed = fleet.deploy("upgrade", engine_env={"STANDIN_FAULT": "crash"}, check=False)
    assert (failed.returncode, failed.stdout.count("which serves again")) == (1, 1)
    assert (fleet.pids(SECOND), fleet.version()) == (others, "2.0")


def test_it_reports_with_a_node_unreachable_and_serve_refuses(fleet):
    fleet.lab.on("spark-2", "systemctl stop ssh")
    found = status(fleet)
    refused = fleet.deploy("serve", served_name="other", check=False)
    assert marked(found) == {"spark-2": ["rank"]}
    assert found["clusters"][0]["nodes"][1]["values"]["rank"] == "unreachable"
    assert found["clusters"][0]["endpoint"]["healthy"]
    assert (refused.returncode, "Nothing was changed" in refused.stdout) == (1, True)
    assert fleet.state()["current"]["served_name"] == "glm-5.3-flash"


def test_a_plain_inventory_keeps_the_ranks_that_the_cluster_was_deployed_with(fleet, tmp_path):
    data = {"ssh_config_file": str(fleet.lab.folder / "ssh_config")}
    (tmp_path / "hosts.py").write_text(f"first = {list(PAIR)}\nsparks = (first[::-1], {data})\n")
    planned = fleet.lab.pyinfra(tmp_path / "hosts.py", "deploys/stop.py", "--dry").stdout
    assert f"keeps the ranks that it was deployed with: {', '.join(PAIR)}" in planned


def test_status_and_stop_need_neither_the_key_nor_the_vault(fleet, vault, tmp_path):
    fleet.deploy("serve", api_key=SECRET)
    without_key = status(fleet)
    assert (without_key["ok"], without_key["clusters"][0]["drift_checked"]) == (True, True)

    vault.write_text(Project(tmp_path).encrypted(f"vault_key: {SECRET}\nvault_root: {fleet.root}\n"))
    fleet.use(api_host="0.0.0.0", api_key="{{ vault_key }}", root="{{ vault_root }}")
    without_vault = status(fleet)
    assert (without_vault["ok"], without_vault["clusters"][0]["drift_checked"]) == (True, False)

    fleet.deploy("stop", "--limit", "lab2", stack="gone", engine_args="--api-key x", model="hf://x")
    assert fleet.pids(SECOND) == [0, 0]
    assert 0 not in fleet.pids(PAIR)


def test_a_stop_that_cannot_reach_one_cluster_stops_the_other_and_fails(fleet):
    for host in SECOND:
        fleet.lab.on(host, "systemctl stop ssh")
    failed = fleet.deploy("stop", check=False)
    assert (failed.returncode, "No host that lab2 serves on answers" in failed.stdout) == (1, True)
    assert fleet.pids(PAIR) == [0, 0]
