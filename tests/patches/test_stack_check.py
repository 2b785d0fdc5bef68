"""`sparkfleet stack check` refuses what a deploy would, and takes the stack that the operator means."""

import hashlib

import pytest

from sparkfleet.site.project import stack_path, template_dir
from tests.patches.support import CORE, RAISED, diff, make_tree, refused, sparkfleet
from tests.sources.repositories import commit
from tests.sources.tiny import write_stack, write_wheel

PATCH = '[[patches]]\npath = "fix.diff"\nsource = "engine"\n'
FIX = diff("engine/core.py", CORE, RAISED)


@pytest.fixture
def stacks(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    return make_tree(tmp_path / "lab/inventories/stacks", {"fix.diff": FIX})


@pytest.fixture
def write(stacks, tmp_path):
    wheel = write_wheel(tmp_path, "engine", "1.0", {"engine/__init__.py": "", "engine/core.py": CORE})
    return lambda **parts: write_stack(stacks, [wheel], **parts)


def test_a_sound_stack_passes_with_its_verdicts(write):
    result = sparkfleet("stack", "check", write(tables=PATCH))
    assert result.exit_code == 0
    assert "patch fix.diff: applies" in result.stdout


@pytest.mark.parametrize(
    ("parts", "patch", "status", "message"),
    [
        ({"tables": PATCH.replace("fix", "lost")}, FIX, 2, "lost.diff is not a file"),
        ({"tables": PATCH}, "<html>Sign in</html>\n", 2, "fix.diff"),
        ({"tables": PATCH}, FIX.replace("-LIMIT = 1", "-LIMIT = 7"), 1, "is conflict"),
        ({"tables": PATCH + 'expect = "applied"'}, FIX, 1, "is applies, and the stack expects applied"),
        ({"tables": '[[patches]]\nname = "exllamav3-arm"'}, FIX, 2, "Did you mean exllamav3-arm64?"),
        ({"top": 'requires = ["more"]'}, FIX, 2, "which the lock lacks"),
        ({"top": 'overrides = ["engine==0.9"]'}, FIX, 2, "wants engine==1.0, but overrides has engine==0.9"),
        ({"tables": '[engine]\nargs = ["--hos", "0.0.0.0"]'}, FIX, 2, "--host"),
        ({"tables": '[engine]\nargs = ["--api-key", "hunter2hunter2"]'}, FIX, 2, "--api-key"),
        ({"tables": '[engine.env]\nVLLM_API_KEY = "hunter2hunter2"'}, FIX, 2, "VLLM_API_KEY"),
        ({"tables": f'[sources.fork]\ngit = "gone"\ncommit = "{"c" * 40}"'}, FIX, 1, "Cannot get commit"),
        ({"tables": f'[sources.a]\narchive = "/dev/zero"\nsha256 = "{"a" * 64}"'}, FIX, 2, "is not a file"),
    ],
)
def test_what_a_deploy_would_refuse(write, stacks, parts, patch, status, message):
    (stacks / "fix.diff").write_text(patch)
    result = sparkfleet("stack", "check", write(**parts))
    assert result.exit_code == status
    assert message in result.stderr
    assert "hunter2" not in result.output


def test_one_run_names_every_mistake(write):
    tables = PATCH.replace("fix", "first") + PATCH.replace("fix", "second") + '[engine]\nargs = ["-dp", "2"]'
    said = sparkfleet("stack", "check", write(top='requires = ["more"]', tables=tables)).stderr
    for mistake in ("first.diff", "second.diff", "--data-parallel-size", "which the lock lacks"):
        assert mistake in said


def test_a_wheel_for_another_platform_is_refused(write, stacks):
    wheel = write_wheel(stacks, "kernels", "1.0", {}).rename(stacks / "kernels-1.0-py3-none-win_amd64.whl")
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    stack = write(tables=f'[sources.kernels]\narchive = "{wheel.name}"\nsha256 = "{digest}"')
    assert "is not a wheel for" in sparkfleet("stack", "check", stack).stderr


@pytest.mark.parametrize("project", ['build-system = "x"', '[build-system]\nrequires = ["-e ."]', "[build"])
def test_a_fork_whose_build_requirements_cannot_be_read_is_refused(write, stacks, project):
    pin = commit(stacks / "fork", {"pyproject.toml": project})
    result = sparkfleet("stack", "check", write(tables=f'[sources.fork]\ngit = "fork"\ncommit = "{pin}"'))
    assert result.exit_code == 2
    assert "Pin a commit that builds" in result.stderr


def test_a_patch_to_kernels_that_are_never_built_is_refused(write, stacks):
    pin = commit(stacks / "fork", {"fork/__init__.py": "", "csrc/gemm.cu": "int tile = 1;\n"})
    (stacks / "fix.diff").write_text(diff("csrc/gemm.cu", "int tile = 1;\n", "int tile = 2;\n"))
    tables = PATCH.replace("engine", "fork") + f'[sources.fork]\ngit = "fork"\ncommit = "{pin}"\n'
    assert sparkfleet("stack", "check", write(tables=tables)).exit_code == 0
    assert "cannot take effect" in sparkfleet("stack", "check", write(tables=tables + "build = false")).stderr


@pytest.mark.parametrize("folder", [".", "inventories", "inventories/stacks", "deploys/more"])
def test_a_name_means_the_labs_stack_in_any_of_its_folders(write, tmp_path, monkeypatch, folder):
    stack = write(name="gb10")
    (tmp_path / "lab" / folder).mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(tmp_path / "lab" / folder)
    assert f"Stack: {stack}\n" in sparkfleet("stack", "check", "gb10").stdout
    assert f"{stack}: there is no source 'vllm'" in refused("bump", "vllm==0.35.0")


def test_a_lab_whose_stacks_are_a_link_is_found_from_inside_them(write, stacks, tmp_path, monkeypatch):
    stack = write(name="gb10")
    stacks.symlink_to(stacks.rename(tmp_path / "shared"))
    monkeypatch.chdir(stacks)
    monkeypatch.setenv("PWD", str(stacks))
    assert stack_path("gb10") == stack


def test_outside_a_lab_the_bundled_stack_is_read_and_never_written(write, tmp_path, monkeypatch):
    """Nor does a folder that anyone can write, such as /tmp, count as the lab of all that lies in it."""
    write(name="gb10")
    (tmp_path / "lab").chmod(0o1777)
    (tmp_path / "lab/mine").mkdir()
    monkeypatch.chdir(tmp_path / "lab/mine")
    assert stack_path("gb10") == template_dir() / "inventories/stacks/gb10.toml"
    assert "is sparkfleet's own" in refused("stack", "lock", "gb10")
    assert "is sparkfleet's own" in refused("bump", "vllm==0.35.0", "--write")
