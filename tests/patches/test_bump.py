"""`sparkfleet bump`: with small wheels in a folder for the rules, and on the real stack."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from sparkfleet.patches import bumps, imports
from sparkfleet.patches.stacks import plan_stack
from sparkfleet.patches.trees import Folder
from sparkfleet.release.locking import resolve
from sparkfleet.site.lock import load_lock
from sparkfleet.site.stack import load_stack
from tests.patches.support import CORE, RAISED, diff, make_tree, make_wheel, refused, snapshot, sparkfleet

STACKS = Path(__file__).parents[2] / "inventories/stacks"
STACK = """\
# Our stack.
format = 1
machine = "aarch64"
python = "3.12"
requires = ["helper==1.0"]  # for now

[sources.vllm]
version = "1.0"  # tried in June

[[patches]]
path = "fix.diff"  # until upstream has it
source = "vllm"
"""
API = {"vllm/api.py": "class Layer: ...\n"}
RELEASES = {
    "1.0": API | {"vllm/core.py": CORE},
    "1.1": API | {"vllm/core.py": CORE + "NEW = 1\n"},
    "2.0": API | {"vllm/core.py": "LIMIT = None\n"},
    "3.0": API | {"vllm/moved.py": CORE},
    "4.0": {"vllm/api.py": "class Renamed: ...\n", "vllm/core.py": CORE},
    "5.0": API | {"vllm/core.py": RAISED},
    "6.0": API | {"vllm/core.py": CORE},
}
NEEDS = {"1.1": "Requires-Dist: extra\n", "6.0": "Requires-Dist: helper>=2\n"}


def publish(folder, name, version, files=(), needs=""):
    info = f"{name}-{version}.dist-info"
    metadata = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/RECORD": "",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    make_wheel(folder / f"{name}-{version}-py3-none-any.whl", dict(files) | metadata)


@pytest.fixture
def stack(tmp_path, monkeypatch):
    """Locked at vllm 1.0, with a folder of wheels as the only index."""
    (wheels := tmp_path / "wheels").mkdir()
    for version, files in RELEASES.items():
        publish(wheels, "vllm", version, files, NEEDS.get(version, ""))
    for name, version in [("helper", "1.0"), ("helper", "2.0"), ("extra", "1.0")]:
        publish(wheels, name, version)
    make_tree(tmp_path, {"uv.toml": "no-index = true\n", "plugin/layer.py": "from vllm.api import Layer\n"})
    variables = {"SPARKFLEET_CACHE": tmp_path / "cache", "UV_CONFIG_FILE": tmp_path / "uv.toml"}
    variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": wheels}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(bumps, "_PLUGIN", tmp_path / "plugin")
    folder = make_tree(
        tmp_path / "stacks", {"ours.toml": STACK, "fix.diff": diff("vllm/core.py", CORE, RAISED)}
    )
    (folder / "ours.lock").write_text(resolve(load_stack(folder / "ours.toml")))
    return folder / "ours.toml"


def bump(stack, *args):
    result = sparkfleet("bump", *args, "--stack", stack, "--json")
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["ok"])
    return report


@pytest.mark.slow
@pytest.mark.parametrize(("bom", "ending"), [("", "\n"), ("\ufeff", "\r\n")])
def test_write_moves_stack_and_lock_and_keeps_every_other_byte(stack, bom, ending):
    text = bom + STACK.replace("\n", ending)
    before = snapshot(make_tree(stack.parent, {stack.name: text}))
    assert bump(stack, "vLLM==1.1", "helper==2.0")["moves"] == [
        {"name": "extra", "from": None, "to": "1.0"},
        {"name": "helper", "from": "1.0", "to": "2.0"},
        {"name": "vllm", "from": "1.0", "to": "1.1"},
    ]
    assert snapshot(stack.parent) == before
    assert bump(stack, "vllm==1.1", "helper==2.0", "--write")["written"]
    assert stack.read_bytes() == text.replace('"1.0"', '"1.1"').replace("==1.0", "==2.0").encode()
    assert list(map(str, load_lock(load_stack(stack)).values())) == ["extra==1.0", "helper==2.0", "vllm==1.1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "verdict", "problem"),
    [
        ("2.0", "conflict", "fix.diff conflicts"),
        ("3.0", "not-applicable", "may only have moved"),
        ("4.0", "applies", "lacks: vllm.api.Layer"),
        ("6.0", "applies", "helper"),
    ],
)
def test_a_bump_with_a_problem_exits_1_and_writes_nothing(stack, version, verdict, problem):
    before = snapshot(stack.parent)
    report = bump(stack, f"vllm=={version}", "helper==1.0", "--write")
    assert [(entry["expected"], entry["verdict"]) for entry in report["patches"]] == [("applies", verdict)]
    assert not report["ok"] and problem in report["problems"][0]
    assert snapshot(stack.parent) == before


@pytest.mark.slow
def test_a_plain_pin_that_stands_in_the_way_moves_too_but_a_range_holds(stack):
    assert bump(stack, "vllm==6.0", "--write")["followed"] == ["helper"]
    assert load_stack(stack).requires == ("helper==2.0",) and load_lock(load_stack(stack))
    stack.write_text(STACK.replace("helper==1.0", "helper<2"))
    assert not bump(stack, "vllm==6.0")["ok"]


@pytest.mark.slow
def test_a_patch_that_upstream_took_can_go_and_the_written_stack_deploys(stack):
    assert "the patch can go" in sparkfleet("bump", "vllm==5.0", "--stack", stack, "--write").stdout
    assert [(item.outcome.verdict, item.as_expected) for item in plan_stack(load_stack(stack))] == [
        ("applied", True)
    ]


@pytest.mark.slow
def test_a_git_source_moves_by_commit(stack, tmp_path):
    def commit(files):
        git = [
            "git",
            "-C",
            make_tree(tmp_path / "fork", files),
            "-c",
            "user.name=t",
            "-c",
            "user.email=t@example.org",
        ]
        for args in (["init", "-q"], ["add", "."], ["commit", "-qm", "change"], ["rev-parse", "HEAD"]):
            said = subprocess.check_output([*git, *args], text=True, env={"PATH": os.environ["PATH"]})
        return said.strip()

    project = {"pyproject.toml": '[build-system]\nrequires = []\n[project]\nname = "vllm"\nversion = "1"\n'}
    first, good, bad = (commit(project | RELEASES[version]) for version in ("1.0", "1.1", "2.0"))
    stack.write_text(STACK.replace('version = "1.0"', f'git = "../fork"\ncommit = "{first}"'))
    assert not bump(stack, f"vllm=={bad}", "--write")["ok"]
    assert "40 hex digits" in refused("bump", "vllm==main", "--stack", stack)
    assert bump(stack, f"vllm=={good}", "--write")["moves"] == [{"name": "vllm", "from": first, "to": good}]
    assert f'commit = "{good}"  # tried in June' in stack.read_text()


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        (["vllm>=1"], "is not NAME==VERSION"),
        (["vlm==1"], "Did you mean vllm?"),
        (["vllm==latest"], "not one exact version"),
        (["transformers==new"], "not one exact version"),
        (["vllm==1", "VLLM==2"], "twice"),
    ],
)
def test_wrong_pins(pins, message):
    assert message in refused("bump", *pins, "--stack", STACKS / "gb10.toml")


def test_which_imports_count_and_which_exist(tmp_path):
    plugin = """\
import vllm.gone
import vllm.kernel as k
from vllm import envs
from vllm.layers import Starred, Typed, Missing
try:
    from vllm.optional import Thing
except ImportError:
    pass
def late():
    return envs.KEPT, envs.DROPPED, k.Local, Starred.method
"""
    library = {
        "vllm/envs.py": "if TYPE_CHECKING:\n    KEPT: bool\n",
        "vllm/kernel.py": "def f():\n    Local = 1\n",
        "vllm/layers/__init__.py": "from .inner import *\nfrom x import y as Typed\n# Missing\n",
        "vllm/layers/inner.py": "from . import *\nclass Starred: ...\n",
    }
    names = imports.imported(make_tree(tmp_path / "plugin", {"a.py": plugin}), "vllm")
    tree = Folder(make_tree(tmp_path, library))
    missing = {name for name in names if not imports.exists(tree, name)}
    assert missing == {"vllm.gone", "vllm.layers.Missing", "vllm.envs.DROPPED", "vllm.kernel.Local"}


@pytest.mark.slow
def test_the_real_stack_refuses_an_exllamav3_that_cannot_be_built_for_arm(tmp_path):
    stack = Path(shutil.copy(STACKS / "gb10.toml", tmp_path))
    shutil.copy(STACKS / "gb10.lock", tmp_path)
    report = bump(stack, "exllamav3==1.4.9", "--write")
    assert not report["ok"] and [entry["verdict"] for entry in report["patches"]] == ["conflict", "applies"]
    assert report["missing_imports"] == []
    assert stack.read_bytes() == (STACKS / "gb10.toml").read_bytes()
