"""A lab that the last release's `sparkfleet init` wrote."""

import inspect
import re
import runpy
import shutil
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from sparkfleet.release import apply as apply_module
from sparkfleet.release.plan import Role
from sparkfleet.site.lock import load_lock
from sparkfleet.site.stack import load_stack
from sparkfleet_runtime.errors import InputError
from tests.last_release.stored import STORED, is_within
from tests.site.project import Project

LAB = STORED / "lab"
DEPLOYS = ("patch", "provision", "rollback", "serve", "status", "stop", "sync", "upgrade")
STACKS = ("fusions", "gb10", "sandbox")


def test_its_inventory_loads_in_pyinfra(tmp_path):
    shutil.copytree(LAB, tmp_path, dirs_exist_ok=True)
    hosts = Project(tmp_path).hosts(file="inventories/lab.py")

    written = yaml.safe_load((LAB / "inventories/lab/hosts.yml").read_text())["sparks"]["hosts"]
    assert sorted(hosts) == list(written)
    for name, variables in written.items():
        assert variables["ansible_host"] in hosts[name]["data"].values()
        assert hosts[name]["data"]["sparkfleet_model"] == "/path/to/GLM-5.3-Flash-EXL3"


@pytest.mark.parametrize("name", DEPLOYS)
def test_its_deploy_hands_roles_to_apply(name, monkeypatch):
    calls = []
    signature = inspect.signature(apply_module.apply)
    monkeypatch.setattr(apply_module, "apply", lambda *roles, **options: calls.append((roles, options)))
    runpy.run_path(str(LAB / f"deploys/{name}.py"))

    ((roles, options),) = calls
    signature.bind(*roles, **options)
    assert roles
    assert all(isinstance(role, Role) for role in roles)


@pytest.mark.parametrize("name", STACKS)
def test_every_value_of_its_stack_comes_through(name):
    path = LAB / f"inventories/stacks/{name}.toml"
    loaded = load_stack(path).model_dump(mode="json", by_alias=True)
    written = tomllib.loads(path.read_text())
    # Loading sorts the clauses of a requirement.
    written["requires"] = [str(Requirement(line)) for line in written.get("requires", [])]
    assert is_within(written, loaded)


@pytest.mark.parametrize("name", STACKS)
def test_every_pin_of_its_lock_comes_through(name):
    stack = load_stack(LAB / f"inventories/stacks/{name}.toml")
    written = re.findall(r"^(\S+==\S+) \\\n +--hash=sha256:(\w+)", stack.lock_path.read_text(), re.MULTILINE)
    assert written
    assert [(str(pin), *pin.hashes) for pin in load_lock(stack).values()] == written


def test_a_stack_of_a_newer_format_is_refused_by_name(tmp_path):
    text = (LAB / "inventories/stacks/gb10.toml").read_text()
    (tmp_path / "gb10.toml").write_text(text.replace("format = 1", "format = 2"))
    with pytest.raises(InputError, match=r"gb10\.toml: format 2 .* Upgrade sparkfleet"):
        load_stack(tmp_path / "gb10.toml")
