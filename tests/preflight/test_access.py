"""What the service user can read is asked of this machine's kernel, on folders that the tests make."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from sparkfleet import preflight
from sparkfleet.site.stack import find_stack
from sparkfleet_runtime.node.system import access
from tests.spark.planning import Plan

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv, to become another user"
)


@pytest.fixture
def top(monkeypatch):
    """Stands for /, with a home as Ubuntu makes them. pytest's own folders are closed to others."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        top = Path(name)
        for path in ("home/lib/libnccl.so.2", "home/cuda/bin/nvcc", "opt/libnccl.so.2", "tmp/libnccl.so.2"):
            (top / path).parent.mkdir(parents=True)
            (top / path).touch()
        for path in (top, *top.rglob("*")):
            path.chmod(0o755)
        (top / "home").chmod(0o750)
        monkeypatch.setattr(access, "HIDDEN", (top / "tmp",))
        yield top


def plan(**settings):
    def answer(node, function, *args):
        return function(None, *args) if function is access.obstacles else []

    return Plan(answer, ranks=[0], **settings).of(preflight.hosts)


@pytest.mark.parametrize("user", ["nobody", "not-made-yet"])
@pytest.mark.parametrize(
    ("setting", "path"),
    [("root", "home/not/there"), ("cuda_home", "home/cuda"), ("nccl_library", "home/lib/libnccl.so.2")],
)
def test_a_path_under_a_closed_home_is_a_problem_until_the_remedy(top, monkeypatch, user, setting, path):
    monkeypatch.setattr(access, "USER", user)
    found = plan(**{setting: top / path})
    assert found.checks == {"access"}
    assert f"cannot read sparkfleet_{setting}, {top / path}: {top}/home has mode 0750" in found.problems
    assert f"`sudo chmod o+x {top}/home`" in found.problems
    (top / "home").chmod(0o751)
    assert plan(**{setting: top / path}).problems == ""


def test_links_are_followed_and_the_file_itself_counts(top):
    (top / "opt/fleet").symlink_to(top / "home/lib")
    assert f"{top}/home has mode 0750" in plan(root=top / "opt/fleet").problems
    (top / "opt/libnccl.so.2").chmod(0o600)
    assert f"chmod o+r {top}/opt/libnccl.so.2" in plan(nccl_library=top / "opt/libnccl.so.2").problems


def test_what_the_unit_hides_is_a_problem_also_behind_a_link(top):
    (top / "opt/link").symlink_to(top / "tmp/libnccl.so.2")
    for library in ("tmp/libnccl.so.2", "opt/link"):
        assert f"a {top}/tmp of their own" in plan(nccl_library=top / library).problems


def test_a_cpu_engine_needs_no_toolkit(top):
    assert plan(cuda_home=top / "home/cuda", stack=find_stack("sandbox")).checks == {"architecture"}
