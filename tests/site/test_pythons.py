"""The package as users install it, on each Python that its classifiers name."""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
from functools import cache

import pytest

from sparkfleet import __version__
from sparkfleet.builds.recipe import Recipe
from sparkfleet.packages.cache import cache_dir
from sparkfleet.remote.bundle import bundle_digest
from sparkfleet.site.project import template_dir
from sparkfleet.site.stack import load_stack
from tests.site import agent_start
from tests.site.interpreters import UV, VERSIONS, interpreter, node_python
from tests.site.project import SECRET, VAULT, Project, contents, new_lab_contents
from tests.sources.tiny import diff_patch, write_stack, write_wheel

pytestmark = pytest.mark.slow

OLDEST, NEWEST = VERSIONS[0], VERSIONS[-1]
NOT_A_USERS = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
STACK = template_dir() / "inventories/stacks/gb10.toml"
NAMES = f"""
from pathlib import Path
from sparkfleet.builds.recipe import Recipe
from sparkfleet.remote.bundle import bundle_digest
from sparkfleet.site.stack import load_stack
print(Recipe(load_stack(Path({str(STACK)!r}))).id, bundle_digest())
"""
# hashlib makes OpenSSL look for its configuration, which conda keeps outside /etc.
SCRIPT = """
import hashlib, pathlib, sys
pathlib.Path(sys.argv[1], "pkg/core.py").write_text(f"SIZE = {hashlib.sha256().digest_size}")
"""


def run(*argv, cwd=None):
    env = {name: value for name, value in os.environ.items() if name not in NOT_A_USERS}
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def environments():
    """They are kept between runs for the libraries' bytecode, which takes longer than the tests."""
    folder = cache_dir("test-installs")
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


@pytest.fixture(scope="module")
def installed(tmp_path_factory, environments):
    """`installed(version)` is an environment. The newest gets a git URL by pip, and the others a wheel."""
    folder = tmp_path_factory.mktemp("pythons")
    source = folder / "source"
    left_out = shutil.ignore_patterns(".venv", ".git", "tests", "__pycache__", ".*_cache")
    shutil.copytree(template_dir(), source, ignore=left_out)
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgSign=false")
    run("git", *author, "commit", "--message=Test", cwd=source)
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, source)
    [wheel] = folder.glob("*.whl")

    @cache
    def install(version):
        python = interpreter(version)
        build = run(python, "-c", "import sys; print(sys.version, sys.base_prefix)")
        venv = environments / f"{version}-{hashlib.sha256(build.encode()).hexdigest()[:12]}"
        whole = venv / "whole"
        if not whole.exists():
            run(python, "-m", "venv", "--clear", "--without-pip", venv)
        whole.unlink(missing_ok=True)
        # With these, it ends with the same packages as an empty environment would.
        as_new = ("--exact", "--upgrade", "--reinstall-package=sparkfleet")
        # uv links the libraries from its cache, where pip would unpack them for each Python.
        run(UV, "pip", "install", "--python", venv, *as_new, wheel)
        if version == NEWEST:
            pip = (venv / "bin/python", "-m", "pip")
            run(*pip, "uninstall", "--yes", "sparkfleet")
            run(*pip, "install", f"git+{source.as_uri()}")
        whole.touch()
        return venv

    return install


@pytest.fixture
def newcomer(version, installed, tmp_path):
    project = Project(tmp_path, programs=installed(version) / "bin")
    for name in NOT_A_USERS:
        project.env.pop(name, None)
    # As on macOS, the way to temporary files leads through a link, and is too long for a socket.
    (tmp_path / "private" / ("x" * 110)).mkdir(parents=True)
    (tmp_path / "var").symlink_to("private")
    project.env["TMPDIR"] = str(tmp_path / "var" / ("x" * 110))
    return project


def output(project, *argv, **env):
    done = project.run(*argv, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Warning" not in done.stderr
    return done.stdout


@pytest.mark.parametrize("version", VERSIONS)
def test_a_newcomers_first_commands(newcomer, version, installed):
    packages = installed(version) / f"lib/python{version}/site-packages"
    assert not list(packages.glob("torch*"))
    assert list(packages.glob("sparkfleet-*/licenses/LICENSE"))
    assert (packages / f"sparkfleet-{__version__}.dist-info").is_dir()
    assert f"version {__version__}" in output(newcomer, "sparkfleet", "--version")
    assert "sparkfleet init my-lab" in output(newcomer, "sparkfleet", "--help")  # Imports every subcommand.
    output(newcomer, "sparkfleet", "init", ".")
    assert contents(newcomer.root) == new_lab_contents()

    output(newcomer, "sparkfleet", "artifact", "synth", "model", "--experts=8", "--layers=4")
    assert "tensor-parallel ranks" in output(newcomer, "sparkfleet", "artifact", "check", "--deep", "model")

    variables = f'key: {newcomer.inline(SECRET)}\nsparkfleet_engine_env: {{PLAIN: "{{{{ key }}}}"}}\n'
    newcomer.write({"inventories/lab/group_vars/all.yml": variables})
    shown = output(newcomer, "pyinfra", "inventories/lab.py", "debug-inventory", "--json", **VAULT)
    last = json.loads(shown)[-1]["data"]
    assert (last["ssh_hostname"], list(last["sparkfleet_engine_env"])) == ("192.0.2.14", ["PLAIN"])
    assert SECRET not in shown

    newcomer.write({"tree/pkg/__init__.py": "", "tree/pkg/core.py": "SIZE = 0", "mod/fix.py": SCRIPT})
    output(newcomer, "sparkfleet", "patch", "apply", "tree", "mod/fix.py")
    assert (newcomer.root / "tree/pkg/core.py").read_text() == "SIZE = 32"

    # Otherwise two controllers of one lab would restart the cluster in turn.
    names = output(newcomer, "python", "-c", NAMES).split()
    assert names == [Recipe(load_stack(STACK)).id, bundle_digest()]


@pytest.mark.parametrize("version", VERSIONS)
def test_it_starts_the_agent_on_a_node_with_another_python(newcomer, version):
    suffix = ".pyc" if sys.version.startswith(f"{version}.") else ".py"
    origin = output(newcomer, "python", "-P", agent_start.__file__, node_python())
    assert origin.endswith(f"/sparkfleet_runtime/__init__{suffix}\n")


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_our_hooks_hold_in_each_series_of_ansible(newcomer):
    variables = f"sparkfleet_keep: 1\nsparkfleet_keep: 2\nansible_become_password: '{{{{ a {SECRET}'\n"
    newcomer.write(
        {
            "lab/hosts": "\ufeff[sparks]\nspark-[1:2]\nspark-2\n[sparks:vars]\nansible_user=ops  # me\n",
            "lab/more.yml": "sparks:\n  var:\n    a: 1\n",
            "lab/group_vars/all.yml": variables,
            "lab/group_vars/sparks.yml": newcomer.encrypted(f"sparkfleet_engine_env: {{A: {SECRET}}}\n"),
        }
    )
    assert "vault cannot be opened" in newcomer.refusal()
    message = newcomer.refusal(**VAULT)
    for part in (
        "spark-2 is listed twice",
        "hosts:5: Ansible takes the comment",
        "has a key var",
        "all.yml:2: sparkfleet_keep is there twice",
        "all.yml:3: not a valid template",
    ):
        assert part in message
    newcomer.write({"lab/hosts": "[sparks]\nspark-[1:2]\n", "lab/more.yml": "sparks:\n"})
    (newcomer.root / "lab/group_vars/all.yml").unlink()
    assert list(newcomer.hosts(**VAULT)["spark-1"]["data"]["sparkfleet_engine_env"]) == ["A"]
    newcomer.write({"lab/hosts": "[sparks]\nspark-[1:999999999]\n"})
    assert "names over 50000 hosts" in newcomer.refusal()


@pytest.mark.parametrize("version", [NEWEST])
def test_a_patch_is_held_to_the_syntax_of_the_nodes_python(newcomer, monkeypatch):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(newcomer.root / ".cache/sparkfleet"))
    newcomer.env.pop("XDG_CACHE_HOME", None)
    before = "try:\n    pass\nexcept OSError:\n    pass\n"
    after = before.replace("OSError", "OSError, KeyError")
    wheel = write_wheel(newcomer.root, "vllm", "1.0", {"vllm/__init__.py": before})
    patch = diff_patch(newcomer.root, "vllm", {"vllm/__init__.py": (before, after)})

    stack = write_stack(newcomer.root, [wheel], tables=patch, python="3.14")
    assert "change.diff: applies" in output(newcomer, "sparkfleet", "stack", "check", stack)
    stack = write_stack(newcomer.root, [wheel], tables=patch, python="3.12")
    refused = newcomer.run("sparkfleet", "stack", "check", stack)
    assert refused.returncode and "vllm/__init__.py would not compile" in refused.stderr


@pytest.mark.parametrize("machine", ["aarch64", "x86_64"])
@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_a_mac_needs_no_compiler(version, machine):
    """Installers take a library's newest release, whether or not that has a wheel."""
    target = (f"--python-version={version}", f"--python-platform={machine}-apple-darwin")
    resolve = (UV, "pip", "compile", "--python", sys.executable, "--no-header", "--no-annotate", *target)
    newest = run(*resolve, template_dir() / "pyproject.toml").splitlines()
    with_wheels = run(*resolve, "--only-binary=:all:", template_dir() / "pyproject.toml").splitlines()
    # The others would fail this test for as long as a new release's wheels are being uploaded.
    limited = [pin for pin in newest if pin.startswith(("bcrypt=", "cryptography=", "gevent="))]
    assert len(limited) == 3
    assert set(limited) <= set(with_wheels)
