"""Drafting and 8 bits in real deploys, on stand-ins."""

import json
import re
import subprocess

import pytest

from sparkfleet.sandbox import access
from sparkfleet.synth import synthesize
from tests.checks.fleet import ROOT, checked_fleet
from tests.plugin.drafters import write_dflash2
from tests.serving.fleet import PAIR


@pytest.fixture(scope="module")
def served(new_module_lab, tmp_path_factory):
    fleet = checked_fleet(new_module_lab, tmp_path_factory.mktemp("stack"))
    model = synthesize(tmp_path_factory.mktemp("model"), experts=8, mtp="bf16")
    fleet.use(model=str(model), skip_checks=["backend", "all-reduce"], keep=0)
    fleet.deploy("serve")
    fleet.first_starts = starts(fleet)
    fleet.save()
    return fleet


@pytest.fixture
def fleet(served):
    return served.reset()


def starts(fleet):
    """Those on spark-2 since the last call: what was started, whether it drafts, and whether in 8 bits."""
    runs = fleet.runs("spark-2")
    return [
        (run["name"], "--speculative-config" in run["argv"], "int8" in " ".join(run["argv"])) for run in runs
    ]


def status(fleet):
    """Fails on drift."""
    found = json.loads(fleet.deploy("status", "--json", stderr=subprocess.PIPE).stdout)
    node = found["clusters"][0]["nodes"][1]
    return node["values"]["speedups"], node["details"].get("speedups", "")


def test_what_fails_its_check_is_left_out_until_a_retry_gains_something(fleet):
    assert fleet.first_starts == [("engine", False, False), ("serve", False, False)]
    fleet.use(drafter="mtp", dense_bits=8)
    fleet.fault("spark-2", "no-drafting")
    said = fleet.deploy("upgrade").stdout
    assert "to int8 in groups of 64" in said and "set sparkfleet_dense_bits: 16" in said
    assert starts(fleet) == [("engine", True, True), ("engine", False, True), ("serve", False, True)]
    why = "without drafting: it failed the check engine on spark-2: vLLM exited with status 1 (NotImplemented"
    assert why in said
    assert (
        "no kernel" in fleet.lab.on("spark-2", "cat", f"{ROOT}/logs/check-engine-drafting-8-bits.log").stdout
    )

    fleet.fault("spark-2")
    again = fleet.deploy("serve").stdout
    assert "No changes." in again and why in again
    running, detail = status(fleet)
    assert running == "8 bits" and why in detail
    assert starts(fleet) == []

    fleet.fault("spark-1", "idle-drafter")
    pids = fleet.pids()
    assert "vLLM made no draft" in fleet.deploy("serve", speedups_retry=True).stdout
    assert fleet.pids() == pids

    fleet.fault("spark-1")
    starts(fleet)
    assert "Logprobs are within" in fleet.deploy("serve", speedups_retry=True).stdout
    assert starts(fleet) == [("engine", True, True), ("serve", True, True)]
    assert status(fleet) == ("drafting, 8 bits", "")


def test_a_speedup_that_fails_a_later_check_is_taken_out_in_the_same_deploy(fleet):
    fleet.use(drafter="mtp", dense_bits=8)
    fleet.deploy("upgrade")
    assert fleet.state()["current"]["speedups"] == ["drafting", "8 bits"]
    fleet.lab.on("spark-2", "find", f"{ROOT}/releases", "-name", "checks.json", "-delete")
    fleet.fault("spark-1", "nan-int8")
    said = fleet.deploy("serve").stdout
    assert "without 8 bits: it failed the check engine on spark-1: in a batch of 3" in said
    assert [fleet.state(host)["current"]["speedups"] for host in PAIR] == [["drafting"]] * 2


def test_a_named_drafter_is_kept_for_as_long_as_anything_needs_it(fleet, tmp_path):
    def artifacts():
        return set(fleet.lab.on("spark-2", "ls", f"{ROOT}/artifacts").stdout.split())

    (model,) = artifacts()
    fleet.use(drafter=str(write_dflash2(tmp_path / "drafter", 256, 256)), dense_bits=8)
    fleet.fault("spark-2", "no-drafting")
    fleet.deploy("serve")
    assert "drafter" not in fleet.state()["current"]
    assert "No changes." in fleet.deploy("serve").stdout

    fleet.fault("spark-2")
    fleet.deploy("serve", speedups_retry=True)
    drafting = fleet.state()["current"]
    folder = f"{ROOT}/artifacts/{drafting['drafter']}"
    assert json.loads(fleet.runs("spark-2")[-1]["argv"][-1])["model"] == folder

    fleet.deploy("serve", drafter=False, skip_checks=["backend", "all-reduce", "engine"])
    assert artifacts() == {model, drafting["drafter"]}
    fleet.lab.on("spark-2", "mv", folder, f"{ROOT}/away")
    fleet.deploy("rollback")
    assert "config.json" in fleet.lab.on("spark-2", "ls", folder).stdout
    assert fleet.state()["current"]["args"] == drafting["args"]


def test_a_speedup_that_only_the_real_launch_fails_is_undone_and_named(fleet):
    fleet.use(drafter="none", skip_checks=["backend", "all-reduce", "engine"])
    fleet.fault("spark-2", "no-drafting")
    failed = fleet.deploy("upgrade", drafter="mtp", check=False)
    assert (failed.returncode, "which serves again" in failed.stdout) == (1, True)
    assert "adds drafting. To try it without, set sparkfleet_drafter: none." in failed.stdout


def test_config_foretells_what_each_rank_is_started_with(fleet, tmp_path):
    fleet.use(drafter="mtp", dense_bits=8, engine_args="--max-num-seqs 3", engine_env={"GREETING": "hello"})
    inventory = tmp_path / "hosts.yml"
    access.write_inventory(inventory, fleet.lab.folder, fleet.lab.hosts, fleet.lab.variables, {})
    options = {"env": {"ANSIBLE_INVENTORY": inventory}, "stderr": subprocess.PIPE}
    cluster = json.loads(fleet.lab.run("sparkfleet", "config", "--json", **options).stdout)["clusters"]["lab"]
    fleet.deploy("upgrade")

    def agrees(foretold, real):
        return re.fullmatch("[^/]+".join(map(re.escape, re.split("<[^<>]+>", foretold))), real)

    def of_rank(host, file):
        return fleet.lab.on(host, "cat", f"/proc/{fleet.pids([host])[0]}/{file}").stdout.split("\0")[:-1]

    for host in PAIR:
        foretold, real = cluster["hosts"][host]["command"], of_rank(host, "cmdline")
        # The interpreter comes before the program.
        real = real[real.index("serve") - 1 :]
        assert len(foretold) == len(real) and all(map(agrees, foretold, real)), (foretold, real)
    assert {"--speculative-config", "sparkfleet_exl3_int8", "--max-num-seqs"} <= set(real)
    variables = dict(entry.split("=", 1) for entry in of_rank("spark-1", "environ"))
    shown = {name: entry["value"] for name, entry in cluster["engine"]["environment"].items()}
    assert shown.pop("GREETING") == "****" and variables["GREETING"] == "hello"
    assert [name for name, value in shown.items() if not agrees(value, variables[name])] == []
