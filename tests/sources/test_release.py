"""The role, through pyinfra and SSH, on four bare hosts. Each test builds on a root of its own."""

import json
import re
import shlex

import pytest

from sparkfleet.release import index
from sparkfleet.site.lock import Pin, format_lock, read_lock
from sparkfleet.site.stack import load_stack
from tests.sources.repositories import PROJECT, commit, git
from tests.sources.tiny import diff_patch, write_stack, write_wheel

HOSTS = ("spark-1", "spark-2", "spark-3", "spark-4")
PAIR = HOSTS[:2]
COMPILER = ["gcc", "libc6-dev", "libpython3.11-dev"]
SETUPTOOLS = Pin("setuptools", "80.10.2")
ENGINE = {"engine/__init__.py": "SPEED = 1\n", "engine/old.py": "OLD = 1\n", "engine/same.py": "SAME = 1\n"}


@pytest.fixture(scope="module")
def lab(new_module_lab):
    return new_module_lab(packages=COMPILER)


class Fleet:
    def __init__(self, lab, folder):
        self.lab, self.folder, self.root = lab, folder, f"/srv/{folder.name}"
        self.engine = write_wheel(folder, "engine", "1.0", ENGINE)

    def stack(self, **options):
        return write_stack(self.folder, [self.engine], self.lab.wheelhouse, **options)

    def deploy(self, stack, *args, hosts=(), **options):
        variables = {"sparkfleet_stack": str(stack), "sparkfleet_root": self.root}
        limit = [f"--limit={host}" for host in hosts]
        return self.lab.deploy("deploys/patch.py", "-y", *limit, *args, variables=variables, **options)

    def sh(self, host, line, **options):
        return self.lab.on(host, f"cd {shlex.quote(self.root)} && {line}", **options).stdout.strip()

    def releases(self, host):
        """The complete ones, oldest first."""
        marks = self.sh(host, "ls -rt releases/*/.sparkfleet-complete", check=False)
        return [mark.rpartition("/")[0] for mark in marks.splitlines()]

    def python(self, host, release, code):
        return self.lab.on(
            host, "runuser", "-u", "sparkfleet", "--", f"{self.root}/{release}/venv/bin/python", "-c", code
        ).stdout.strip()


@pytest.fixture
def fleet(lab, tmp_path):
    return Fleet(lab, tmp_path)


def speed_patch(fleet, speed):
    changes = {
        "engine/__init__.py": (ENGINE["engine/__init__.py"], f"SPEED = {speed}\n"),
        "engine/old.py": (ENGINE["engine/old.py"], ""),
    }
    return diff_patch(fleet.folder, "engine", changes)


def test_a_release_is_planned_built_kept_and_repaired(fleet):
    stack = fleet.stack(tables=speed_patch(fleet, 2))
    assert fleet.deploy(stack, "--dry").stdout.count("+SPEED = 2") == 1
    assert fleet.lab.on("spark-1", "test", "-e", fleet.root, check=False).returncode == 1

    fleet.deploy(stack)
    (first,) = fleet.releases("spark-1")
    plugins = (
        "from importlib.metadata import entry_points; print(entry_points(group='vllm.general_plugins').names)"
    )
    for host in HOSTS:
        assert fleet.python(host, first, "import engine; print(engine.SPEED)") == "2"
        assert "sparkfleet" in fleet.python(host, first, plugins)
    record = json.loads(fleet.sh("spark-2", f"cat {first}/release.json"))
    assert (record["stack"], record["sources"]) == ("tiny", {"engine": "1.0"})
    assert [(patch["name"], patch["verdict"]) for patch in record["patches"]] == [("change.diff", "applies")]

    # One host has its patched files edited; the other was cut off before the mark.
    package = f"{first}/venv/lib/python3.11/site-packages/engine"
    fleet.sh("spark-1", f"echo 'SPEED = 9' > {package}/__init__.py && touch {package}/old.py")
    fleet.sh("spark-2", f"rm {first}/.sparkfleet-complete {package}/same.py")
    assert "engine/__init__.py" in fleet.deploy(stack).stdout
    for host in HOSTS:
        assert fleet.python(host, first, "import engine.same; print(engine.SPEED)") == "2"
        assert "old" not in fleet.sh(host, f"ls {package}")

    snapshot = "find releases builds logs -printf '%p %T@\\n'"
    before = fleet.sh("spark-1", snapshot)
    stack.write_text(f"# a comment\n{stack.read_text()}\n[engine]\nargs = ['--quick']")
    assert "SPEED" not in fleet.deploy(stack).stdout
    assert fleet.sh("spark-1", snapshot) == before

    fleet.deploy(fleet.stack(tables=speed_patch(fleet, 3)))
    speeds = [
        fleet.python("spark-1", r, "import engine; print(engine.SPEED)") for r in fleet.releases("spark-1")
    ]
    assert speeds == ["2", "3"]
    assert fleet.sh("spark-1", "stat -c %h releases/*/venv/lib/*/*/engine/__pycache__/same.*").split() == [
        "2",
        "2",
    ]


def fork_stack(fleet, pin, tables=""):
    table = f'[sources.fork]\ngit = "fork"\ncommit = "{pin}"\nenv = {{ FORK_EXTRA = "20" }}\n'
    stack = fleet.stack(top=f"packages = {json.dumps(COMPILER)}", tables=table + tables)
    setuptools = index.wheel(SETUPTOOLS, index.Platform.of(load_stack(stack)))
    pins = [
        *read_lock(load_stack(stack)).values(),
        Pin(SETUPTOOLS.name, SETUPTOOLS.version, (index.sha256(setuptools),)),
    ]
    stack.with_suffix(".lock").write_text(format_lock(pins))
    (fleet.lab.wheelhouse / setuptools.name).write_bytes(setuptools.read_bytes())
    return stack


def compilations(fleet):
    return sum(
        len(re.findall(r"== .* Building fork with \d+ jobs", fleet.sh(h, "cat logs/build-*"))) for h in PAIR
    )


def test_a_fork_compiles_once_for_the_fleet_and_again_only_when_it_changes(fleet):
    repository = fleet.folder / "fork"
    pin = commit(repository, PROJECT)
    git(repository, "tag", "v1")
    native = PROJECT["native.c"]
    patch = diff_patch(
        fleet.folder, "fork", {"native.c": (native, native.replace("100", "300"))}, name="c.diff"
    )
    fleet.deploy(fork_stack(fleet, pin, patch), hosts=PAIR)
    (first,) = fleet.releases("spark-1")
    for host in PAIR:
        assert fleet.python(host, first, "import fork.native as n; print(n.answer)") == "320"
    assert compilations(fleet) == 1

    broken = commit(repository, {"native.c": native + "#error the kernel is not ready\n"})
    git(repository, "tag", "--force", "v1")
    fleet.deploy(fork_stack(fleet, pin, patch + speed_patch(fleet, 2)), hosts=PAIR)
    assert (
        fleet.python("spark-2", fleet.releases("spark-2")[1], "import fork.native as n; print(n.answer)")
        == "320"
    )
    assert compilations(fleet) == 1

    failed = fleet.deploy(fork_stack(fleet, broken), hosts=PAIR, check=False)
    assert failed.returncode == 1
    assert "#error the kernel is not ready" in failed.stdout
    assert f"{fleet.root}/logs/build-" in failed.stdout
    assert "Traceback (most recent call last):\n  File" not in failed.stdout
    assert [len(fleet.releases(host)) for host in PAIR] == [2, 2]


def test_a_wheelhouse_that_falls_short_stops_the_deploy_before_any_change(fleet):
    stack = write_stack(fleet.folder, [write_wheel(fleet.folder, "elsewhere", "1.0", {})])
    refused = fleet.deploy(stack, check=False)
    assert refused.returncode != 0
    assert "lacks elsewhere==1.0" in refused.stdout
    assert fleet.lab.on("spark-1", "test", "-e", fleet.root, check=False).returncode == 1
