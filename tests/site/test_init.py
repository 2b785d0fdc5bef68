import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from sparkfleet.__main__ import main
from sparkfleet.site.project import template_dir


def init(folder):
    return CliRunner().invoke(main, ["init", str(folder)])


def contents(root):
    files = (path for name in ("inventories", "deploys") for path in (root / name).rglob("*"))
    return {p.relative_to(root): p.read_bytes() for p in files if p.is_file() and p.suffix != ".pyc"}


def test_it_adds_what_is_missing_and_overwrites_nothing(tmp_path):
    project = tmp_path / "new/my lab"
    assert init(project).exit_code == 0
    assert contents(project) == contents(template_dir())
    edited, lost, link = (
        project / "inventories" / name for name in ("lab/hosts.yml", "lab.py", "stacks/gb10.lock")
    )
    edited.write_text("mine")
    lost.unlink()
    link.unlink()
    link.symlink_to(tmp_path / "elsewhere")
    result = init(project)
    assert (result.exit_code, edited.read_text(), lost.exists()) == (0, "mine", True)
    assert not (tmp_path / "elsewhere").exists()
    assert f"kept {edited}" in result.output and "Wrote 1 of" in result.output


def test_a_file_in_the_way_stops_it_before_it_writes(tmp_path):
    (tmp_path / "inventories").write_text("mine")
    result = init(tmp_path)
    assert result.exit_code == 2 and "inventories is not a folder" in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["inventories"]


@pytest.mark.slow
def test_a_wheel_works_in_a_clean_environment_without_torch(tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    left_out = shutil.ignore_patterns(".venv", ".git", "tests", "__pycache__", ".*_cache")
    shutil.copytree(template_dir(), source, ignore=left_out)
    env = {key: value for key, value in os.environ.items() if not key.startswith(("ANSIBLE_", "PYTHONPATH"))}

    def run(*argv, cwd=tmp_path):
        done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    pip = (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-deps", source)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*pip, "--python", venv, "install", "--no-compile", *tmp_path.glob("*.whl"))
    expected = contents(source)
    shutil.rmtree(source)
    assert not list(venv.glob("lib/*/site-packages/torch*"))
    assert list(venv.glob("lib/*/site-packages/sparkfleet-*/licenses/LICENSE"))

    project = Path(tmp_path, "lab")
    assert "version 0." in run(venv / "bin/sparkfleet", "--version")
    assert "sparkfleet init my-lab" in run(venv / "bin/sparkfleet", "--help")  # Imports every subcommand.
    run(venv / "bin/sparkfleet", "init", project)
    assert contents(project) == expected
    assert "192.0.2.14" in run(venv / "bin/pyinfra", "inventories/lab.py", "debug-inventory", cwd=project)
    node_wheel = "from sparkfleet.builds.runtime_wheel import runtime; print(runtime().filename)"
    assert run(venv / "bin/python", "-c", node_wheel).startswith("sparkfleet_runtime-")
