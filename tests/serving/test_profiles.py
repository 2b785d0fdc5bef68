"""Profiles in a lab from `sparkfleet init`, with two clusters. Each test starts from the plain inventory."""

import json
import re
import shutil
import subprocess

import pytest

from sparkfleet.synth import synthesize
from tests.plugin.drafters import write_dflash2
from tests.sandbox.lab import PROJECT
from tests.serving.fleet import VARIABLES, Fleet, small_model, standin_stack
from tests.site.project import BIN
from tests.sources.tiny import diff_patch

PRODUCTION = ("spark-1", "spark-2")
STAGING = "spark-3"


@pytest.fixture(scope="module")
def served(new_module_lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiles")
    project = folder / "lab"
    subprocess.run([BIN / "sparkfleet", "init", project], check=True, capture_output=True)
    # Labs hold copies of these, which know nothing of profiles.
    old = PROJECT / "tests/data/last_release/lab"
    shutil.copytree(old / "deploys", project / "deploys", dirs_exist_ok=True)
    shutil.copy(old / "inventories/lab.py", project / "inventories")

    fleet = Fleet(new_module_lab(3, variables=VARIABLES), project=project)
    fleet.clusters = {host: {"sparkfleet_cluster": "production"} for host in PRODUCTION}
    fleet.clusters[STAGING] = {"sparkfleet_cluster": "staging"}
    fleet.stack = lambda version: standin_stack(folder, fleet.lab.wheelhouse, version)
    for file in fleet.stack("1.0").parent.glob("tiny.*"):
        shutil.copy(file, project / "inventories/stacks")
    fleet.use(stack="tiny", model=small_model(folder), keep=0, engine_args="--seed 1")
    fleet.deploy("serve")
    fleet.save()
    return fleet


@pytest.fixture
def fleet(served):
    return served.reset()


def write_profile(fleet, name, **settings):
    path = fleet.project / f"inventories/profiles/{name}.yml"
    path.write_text("".join(f"sparkfleet_{key}: {value}\n" for key, value in settings.items()))
    return path


def select(fleet, name, deploy="serve", limit="production", **options):
    return fleet.deploy(deploy, "--limit", limit, "--data", f"sparkfleet_profile={name}", **options)


def status(fleet, check=True):
    """By cluster. With `check`, it fails on drift."""
    found = json.loads(fleet.deploy("status", "--json", stderr=subprocess.PIPE, check=check).stdout)
    return {cluster["name"]: cluster for cluster in found["clusters"]}


def changes(done):
    return re.findall(r"^  ~ [^:]*: (.*)", done.stdout, re.MULTILINE)


def folders(fleet):
    return set(fleet.lab.on("spark-2", "cd /opt/sparkfleet && ls -d releases/* artifacts/*").stdout.split())


def test_part_of_a_cluster_cannot_take_another_profile(fleet):
    write_profile(fleet, "same", engine_args="--seed 1")
    refused = select(fleet, "same", limit="spark-2", check=False)
    assert (refused.returncode, "without --limit" in refused.stdout) == (1, True)
    assert "profile" not in fleet.state("spark-2")["current"]


def test_a_cluster_remembers_its_profile(fleet):
    select(fleet, "long-context")
    arguments = " ".join(fleet.state()["current"]["args"])
    assert "--seed 1 --max-model-len 524288" in arguments
    plain = fleet.deploy("upgrade").stdout
    assert "long-context (inventories/profiles/long-context.yml), which its nodes remember" in plain
    assert "No changes." in plain

    write_profile(fleet, "wrong", engine_env={"STANDIN_FAULT": "wrong"})
    failed = select(fleet, "wrong", check=False)
    assert (failed.returncode, "stays with the profile long-context" in failed.stdout) == (1, True)

    # A colleague's checkout lacks the file.
    file = fleet.project / "inventories/profiles/long-context.yml"
    away = file.rename(fleet.project / "away")
    refused = fleet.deploy("sync", check=False)
    assert refused.returncode == 1
    assert "has no inventories/profiles/long-context.yml. Update your checkout" in refused.stdout
    seen = status(fleet, check=False)["production"]
    assert (seen["profile"], seen["endpoint"]["healthy"]) == ("long-context", True)
    assert (seen["drift_checked"], "Update your checkout" in seen["problems"][0]) == (False, True)
    fleet.deploy("stop", "--limit", "production")
    assert fleet.pids(PRODUCTION) == [0, 0]

    away.rename(file)
    fleet.deploy("serve")
    assert " ".join(fleet.state()["current"]["args"]) == arguments
    assert "production's profile: long-context" in fleet.deploy("status").stdout
    fleet.deploy("rollback", "--limit", "production")
    assert "profile" not in fleet.state()["current"]


def test_going_back_to_any_of_three_profiles_copies_and_builds_nothing(fleet, tmp_path):
    other = synthesize(tmp_path / "other", experts=4)
    # With the check `engine` skipped, this launch has the drafter only since it is named.
    drafter = write_dflash2(tmp_path / "drafter", 256, 256)
    first = write_profile(fleet, "first", stack=fleet.stack("2.0"), model=other, drafter=drafter)
    write_profile(fleet, "second", stack=fleet.stack("3.0"))
    plain = folders(fleet)
    select(fleet, "first")
    of_first = folders(fleet) - plain
    assert len(of_first) == 3

    # A checkout that lacks a profile prunes nothing of it.
    away = first.rename(tmp_path / "away")
    select(fleet, "second")
    write_profile(fleet, "third", engine_args="--seed 2")
    select(fleet, "third")
    away.rename(first)
    everything = folders(fleet)
    for name, version in (("first", "2.0"), ("second", "3.0"), ("none", "1.0")):
        (change,) = changes(select(fleet, name))
        assert change.startswith(f"switch to vllm {version}")
        assert (fleet.version(), folders(fleet)) == (version, everything)

    fleet.deploy("forget", "--data", "sparkfleet_forget_profile=first")
    assert folders(fleet) == everything - of_first


def test_a_stack_is_tried_on_staging_and_then_promoted(fleet):
    """The steps of docs/profiles.md."""
    stacks = fleet.project / "inventories/stacks"
    patch = diff_patch(stacks, "vllm", {"vllm/tuning.py": ("BLOCK = 64\n", "BLOCK = 128\n")})
    (stacks / "candidate.toml").write_text(f'extends = "tiny"\n\n{patch}')
    write_profile(fleet, "candidate", stack="candidate")
    before, pids = fleet.state()["current"]["release"], fleet.pids(PRODUCTION)

    select(fleet, "candidate", limit="staging")
    found = status(fleet)
    proved = found["staging"]["nodes"][0]["values"]["release"]
    assert (found["staging"]["profile"], found["production"]["profile"]) == ("candidate", None)
    assert (proved != before, fleet.pids(PRODUCTION)) == (True, pids)

    fleet.use(stack="candidate")
    pids = fleet.pids([STAGING])
    assert "switch to vllm 1.0 with other patches" in fleet.deploy("upgrade").stdout
    assert fleet.state("spark-2")["current"]["release"] == proved

    select(fleet, "none", limit="staging")
    assert ("profile" in fleet.state(STAGING)["current"], fleet.pids([STAGING])) == (False, pids)
