"""The last release's own code, out of git's history, and simulated Sparks for it to deploy."""

import os
import subprocess

import pytest

from sparkfleet.synth import synthesize
from tests.sandbox.lab import PROJECT
from tests.serving.fleet import HOSTS, Fleet, standin_stack
from tests.spark.simulation import P0, Sparks, switch

LAST_RELEASE = "81a876b"


def unpack(folder):
    archive = subprocess.run(["git", "archive", LAST_RELEASE], cwd=PROJECT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {LAST_RELEASE} in git's history")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def variables(project):
    """With these, Python imports that project's sparkfleet in place of the installed one."""
    return {"PYTHONPATH": f"{project / 'roles'}{os.pathsep}{project / 'runtime'}"}


def stack(fleet, folder, version="1.0", tables=""):
    """The stand-in for vLLM, with the flags that the last release gave the real one."""
    gb10 = (fleet.project / "inventories/stacks/gb10.toml").read_text()
    engine = gb10[gb10.index("\n[engine]") :]
    return str(standin_stack(folder, fleet.lab.wheelhouse, version, device="cuda", tables=tables + engine))


def bare_fleet(project, new_lab, folder):
    fleet = Fleet(Sparks(new_lab, folder, fabric=switch, dgx_os=True).lab, project=project)
    for host in HOSTS:
        fleet.lab.cut(host, *P0)
    fleet.use(
        stack=stack(fleet, folder),
        model=str(synthesize(folder / "model", experts=8, mtp="bf16")),
        skip_checks=["backend", "all-reduce"],
    )
    return fleet


def serve(fleet):
    fleet.lab.deploy("deploys/serve.py", "-y", cwd=fleet.project, env=variables(fleet.project))
    assert "speedups" not in fleet.state()["current"], "this version ran in the last one's place"
