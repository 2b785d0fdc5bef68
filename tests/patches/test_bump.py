"""`sparkfleet bump`: with small wheels in a folder for the rules, and on the real stack."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sparkfleet.packages import locking
from sparkfleet.packages.locking import resolution, resolve
from sparkfleet.patches.stacks import bumps, imports
from sparkfleet.patches.stacks.series import plan_stack
from sparkfleet.patches.tree.views import Folder
from sparkfleet.site.lock import load_lock
from sparkfleet.site.stack import load_stack
from tests.patches.labs import API, publish, use_index
from tests.patches.support import CORE, RAISED, diff, make_tree, refused, snapshot, sparkfleet
from tests.sources.repositories import commit, git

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


@pytest.fixture
def stack(tmp_path, monkeypatch):
    """Locked at vllm 1.0, with a folder of wheels as the only index."""
    (wheels := tmp_path / "wheels").mkdir()
    for version, files in RELEASES.items():
        publish(wheels, "vllm", version, files, NEEDS.get(version, ""))
    for name, version in [("helper", "1.0"), ("helper", "2.0"), ("extra", "1.0")]:
        publish(wheels, name, version)
    use_index(wheels, monkeypatch)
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
        {"name": "extra", "from": None, "to": "1.0", "required_by": ["vllm"]},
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
    said = sparkfleet("bump", "vllm==5.0", "--stack", stack, "--write").stdout
    assert said.startswith(f"Stack: {stack}\n")
    assert "the patch can go" in said
    assert [(item.outcome.verdict, item.as_expected) for item in plan_stack(load_stack(stack))] == [
        ("applied", True)
    ]


@pytest.mark.slow
def test_a_wrong_expect_is_not_excused_by_a_bump_that_leaves_its_source(stack):
    stack.write_text(STACK + 'expect = "not-needed"\n')
    before = snapshot(stack.parent)
    for pin in ("vllm==1.0", "helper==2.0"):
        assert "the stack expects not-needed" in bump(stack, pin, "--write")["problems"][0]
    assert snapshot(stack.parent) == before


@pytest.mark.slow
def test_a_bump_refuses_flags_that_a_deploy_would(stack):
    stack.write_text(STACK + '[engine]\nargs = ["--host", "0.0.0.0"]\n')
    assert "--host" in bump(stack, "vllm==1.1")["problems"][0]


@pytest.mark.slow
def test_a_version_means_the_same_however_many_zeros_it_ends_in(stack):
    before = snapshot(stack.parent)
    report = bump(stack, "vllm==1", "helper==1.0.0", "--write")
    assert (report["stack"], report["moves"]) == (str(stack), [])
    assert snapshot(stack.parent) == before
    assert bump(stack, "vllm==5", "--write")["moves"] == [{"name": "vllm", "from": "1.0", "to": "5.0"}]
    assert 'version = "5.0"' in stack.read_text()


@pytest.mark.slow
def test_a_lock_that_lags_behind_the_stack_shows_as_a_move(stack):
    stack.write_text(STACK.replace('"1.0"', '"1.1"'))
    assert {"name": "vllm", "from": "1.0", "to": "1.1"} in bump(stack, "vllm==1.1")["moves"]


def overriding(stack, *overrides):
    stack.write_text(STACK.replace("[sources", f"overrides = {json.dumps(overrides)}\n[sources"))


@pytest.mark.slow
def test_an_exact_override_moves_with_its_pin(stack):
    overriding(stack, "vllm==1.0", "helper==1.0")
    assert bump(stack, "vllm==1.1", "helper==2.0", "--write")["written"]
    assert load_stack(stack).overrides == ("vllm==1.1", "helper==2.0")
    assert list(map(str, load_lock(load_stack(stack)).values())) == ["extra==1.0", "helper==2.0", "vllm==1.1"]


@pytest.mark.slow
def test_a_range_in_overrides_neither_loosens_a_pin_nor_is_passed(stack):
    overriding(stack, "vllm<5")
    assert bump(stack, "vllm==1.1", "--write")["written"]
    assert sparkfleet("stack", "lock", stack, "--upgrade").exit_code == 0
    assert load_lock(load_stack(stack))["vllm"].version == "1.1"
    assert "but overrides has vllm<5" in refused("bump", "vllm==5.0", "--stack", stack)


@pytest.mark.slow
def test_a_bump_that_the_lock_would_not_follow_fails(stack):
    overriding(stack, "extra==0.9")
    assert "the lock would not have extra 1.0" in bump(stack, "extra==1.0")["problems"][0]
    stack.write_text('exclude = ["helper"]\n' + STACK)
    assert "helper is in exclude" in refused("bump", "helper==2.0", "--stack", stack)


@pytest.mark.slow
def test_a_build_that_no_index_has_is_pointed_to_archive(stack):
    bumped = sparkfleet("bump", "vllm==1.0+cu130", "--stack", stack)
    stack.write_text(STACK.replace('"1.0"', '"1.0+cu130"'))
    for result in (bumped, sparkfleet("stack", "lock", stack)):
        assert result.exit_code == 1
        assert 'give [sources.vllm] archive = "' in result.stderr


@pytest.mark.slow
def test_patches_meet_the_wheel_that_is_locked_and_not_one_cached_from_elsewhere(stack, tmp_path):
    assert bump(stack, "vllm==1.1")["ok"]
    publish(tmp_path / "wheels", "vllm", "1.1", RELEASES["2.0"])
    assert [entry["verdict"] for entry in bump(stack, "vllm==1.1")["patches"]] == ["conflict"]


@pytest.mark.slow
@pytest.mark.parametrize("command", [("bump", "extra==1.0", "--write", "--stack"), ("stack", "lock")])
def test_what_is_saved_while_a_command_runs_is_kept(stack, monkeypatch, command):
    other_bump = [sys.executable, "-m", "sparkfleet", "bump", "helper==2.0", "--write", "--stack", stack]
    # Without vLLM, so that the other process has no plugin to check.
    stack.write_text(STACK.replace("vllm", "extra").partition("[[")[0])
    saved = []

    def slow_resolve(*args, **options):
        text = resolution(*args, **options)
        subprocess.run(other_bump, check=True, capture_output=True)
        saved.append(snapshot(stack.parent))
        return text

    monkeypatch.setattr(bumps, "resolution", slow_resolve)
    monkeypatch.setattr(locking, "resolution", slow_resolve)
    result = sparkfleet(*command, stack)
    assert result.exit_code == 1
    assert "changed while this ran" in result.stderr
    assert [snapshot(stack.parent)] == saved
    assert load_lock(load_stack(stack))["helper"].version == "2.0"


@pytest.mark.slow
def test_a_lock_that_is_a_link_stays_one_and_keeps_its_mode(stack, tmp_path):
    lock = stack.with_suffix(".lock")
    real = lock.rename(tmp_path / "shared.lock")
    real.write_text("")
    real.chmod(0o660)
    lock.symlink_to(real)
    assert sparkfleet("stack", "lock", stack).exit_code == 0
    assert "vllm==1.0" in real.read_text()
    assert real.stat().st_mode & 0o777 == 0o660


FORK = {"pyproject.toml": '[build-system]\nrequires = []\n[project]\nname = "vllm"\nversion = "1"\n'}


def pin_fork(stack, pin):
    stack.write_text(STACK.replace('version = "1.0"', f'git = "../fork"\ncommit = "{pin}"'))


@pytest.mark.slow
def test_a_git_source_moves_by_commit(stack, tmp_path):
    first, good, bad = (commit(tmp_path / "fork", FORK | RELEASES[name]) for name in ("1.0", "1.1", "2.0"))
    pin_fork(stack, first)
    assert not bump(stack, f"vllm=={bad}", "--write")["ok"]
    assert "40 hex digits" in refused("bump", "vllm==main", "--stack", stack)
    assert bump(stack, f"vllm=={good}", "--write")["moves"] == [{"name": "vllm", "from": first, "to": good}]
    assert f'commit = "{good}"  # tried in June' in stack.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [("csrc/gemm.cu", "csrc/moe/gemm.cu"), ("csrc", "kernels"), ("vllm/api.py", "vllm/base.py")],
)
def test_a_fork_in_which_one_of_a_patchs_files_moved_is_not_written(stack, tmp_path, old, new):
    fork = tmp_path / "fork"
    files = FORK | RELEASES["1.0"] | {"csrc/gemm.cu": "int tile = 1;\n"}
    pin_fork(stack, commit(fork, files))
    second = "vllm/api.py" if old.startswith("vllm") else "csrc/gemm.cu"
    changes = diff("vllm/core.py", CORE, RAISED) + diff(second, files[second], "tile = 2\n")
    make_tree(stack.parent, {"fix.diff": changes})
    (fork / new).parent.mkdir(exist_ok=True)
    git(fork, "mv", old, new)
    before = snapshot(stack.parent)
    report = bump(stack, f"vllm=={commit(fork, {})}", "--write")
    assert "fix.diff conflicts" in report["problems"][0]
    assert snapshot(stack.parent) == before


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
    first, *others = [entry["verdict"] for entry in report["patches"]]
    assert (report["ok"], first, set(others)) == (False, "conflict", {"applies"})
    assert report["missing_imports"] == []
    assert stack.read_bytes() == (STACKS / "gb10.toml").read_bytes()
