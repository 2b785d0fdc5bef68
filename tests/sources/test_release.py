"""The roles, through pyinfra and SSH, on bare hosts in two clusters. Each test has a root of its own."""

import json
import re
import shlex
import shutil

import pytest

from sparkfleet.packages import index
from sparkfleet.site.lock import Pin, format_lock
from sparkfleet.site.stack import load_stack
from tests.sandbox.snapshot import Snapshot
from tests.site.interpreters import interpreter
from tests.sources import kernels
from tests.sources.repositories import PROJECT, commit, git
from tests.sources.tiny import diff_patch, pin_of, write_stack, write_wheel

HOSTS = ("spark-1", "spark-2", "spark-3")
PAIR = ("spark-1", "spark-4")
SECOND = {"spark-4": {"sparkfleet_cluster": "second"}}
COMPILER = ["gcc", "libc6-dev", "libpython3.11-dev"]
SETUPTOOLS = Pin("setuptools", "80.10.2")
ENGINE = {"engine/__init__.py": "SPEED = 1\n", "engine/old.py": "OLD = 1\n", "engine/same.py": "SAME = 1\n"}
PRUNE = """
import pathlib, sys
from sparkfleet_runtime.node import layout
from sparkfleet_runtime.node.builds import releases
releases.prune(layout.Layout(pathlib.Path.cwd()), sys.argv[1:])
"""


@pytest.fixture(scope="module")
def bare(new_module_lab):
    return Snapshot(new_module_lab(hosts=4, packages=COMPILER))


@pytest.fixture
def lab(bare, borrow):
    return borrow(bare)


class Fleet:
    def __init__(self, lab, folder):
        self.lab, self.folder, self.root = lab, folder, f"/srv/{folder.name}"
        self.engine = write_wheel(folder, "engine", "1.0", ENGINE)

    def stack(self, **options):
        return write_stack(self.folder, [self.engine], self.lab.wheelhouse, **options)

    def deploy(self, stack, *args, hosts=HOSTS, second_stack=None, settings=None, **options):
        variables = {"sparkfleet_stack": str(stack), "sparkfleet_root": self.root}
        variables |= {f"sparkfleet_{name}": value for name, value in (settings or {}).items()}
        second = {"sparkfleet_stack": str(second_stack or stack)}
        options |= {"variables": variables, "host_variables": {h: v | second for h, v in SECOND.items()}}
        limit = [f"--limit={host}" for host in hosts]
        return self.lab.deploy("deploys/patch.py", "-y", *limit, *args, **options)

    def prune(self, host, *releases):
        ids = [release.rpartition("/")[2] for release in releases]
        self.sh(host, shlex.join(["env", "PYTHONPATH=agent.pyz", "python3", "-c", PRUNE, *ids]))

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
    plan = fleet.deploy(stack, "--dry", hosts=[*HOSTS, *SECOND]).stdout
    assert plan.count("+SPEED = 2") == 1
    assert f"{', '.join([*HOSTS, *SECOND])}: patch engine with change.diff" in plan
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
    assert "restore what was edited in release" in fleet.deploy(stack).stdout
    for host in HOSTS:
        assert fleet.python(host, first, "import engine.same; print(engine.SPEED)") == "2"
        assert "old" not in fleet.sh(host, f"ls {package}")

    snapshot = "find releases builds logs -printf '%p %T@\\n'"
    before = fleet.sh("spark-1", snapshot)
    stack.write_text(f"# a comment\n{stack.read_text()}\n[engine]\nargs = ['--quick']")
    assert "SPEED" not in fleet.deploy(stack).stdout
    assert fleet.sh("spark-1", snapshot) == before

    fleet.deploy(fleet.stack(tables=speed_patch(fleet, 3)), hosts=["spark-1"])
    both = fleet.releases("spark-1")
    assert [fleet.python("spark-1", r, "import engine; print(engine.SPEED)") for r in both] == ["2", "3"]
    links = fleet.sh("spark-1", "stat -c %h releases/*/venv/lib/*/*/engine/__pycache__/same.*")
    assert links.split() == ["2", "2"]


def test_an_edit_that_reached_the_cache_comes_back_in_no_release(fleet):
    stack = fleet.stack()
    fleet.deploy(stack, hosts=["spark-1"])
    (first,) = fleet.releases("spark-1")
    package = f"{first}/venv/lib/python3.11/site-packages/engine"
    # In place, with the size and the time kept, and so through the link into uv's cache.
    edit = f"cp -p {package}/same.py was && echo 'SAME = 7' 1<> {package}/same.py"
    fleet.sh("spark-1", f"{edit} && touch -r was {package}/same.py && echo 'X = 1' > {package}/mine.py")
    fleet.sh("spark-1", "cd builds/uv-cache/archive-*/*/engine && echo 'Y = 1' > stray.py")
    assert fleet.sh("spark-1", "cat builds/uv-cache/archive-*/*/engine/same.py") == "SAME = 7"

    said = fleet.deploy(stack, hosts=["spark-1"]).stdout
    assert "No node has a good copy of engine/mine.py, engine/same.py" in said
    assert fleet.releases("spark-1") == [first]
    assert fleet.python("spark-1", first, "import engine.same as s; print(s.SAME)") == "1"
    assert fleet.sh("spark-1", f"cd {package} && ls *.py").split() == ["__init__.py", "old.py", "same.py"]
    kept = fleet.sh("spark-1", "cat builds/edited/*/venv/lib/*/*/engine/*.py")
    assert kept.splitlines() == ["X = 1", "SAME = 7"]
    assert "No changes." in fleet.deploy(stack, hosts=["spark-1"]).stdout


def test_a_root_that_is_someone_elses_is_refused_and_left_alone(fleet):
    stack = fleet.stack()
    fleet.lab.on("spark-1", f"install -d -o spark {fleet.root}/cache && touch {fleet.root}/cache/mine")
    fleet.lab.on("spark-2", f"install -d -m 777 {fleet.root}")
    refused = fleet.deploy(stack, check=False)
    assert refused.returncode == 1
    assert f"spark-1: {fleet.root} holds cache, which sparkfleet did not make" in refused.stdout
    assert f"spark-2: Every user can write {fleet.root}" in refused.stdout
    assert fleet.sh("spark-1", "find . -mindepth 1 -printf '%p %u,'") == "./cache spark,./cache/mine root,"


def fork_stack(fleet, pin, tables="", name="tiny"):
    table = f'[sources.fork]\ngit = "fork"\ncommit = "{pin}"\nenv = {{ FORK_EXTRA = "20" }}\n'
    stack = fleet.stack(name=name, top=f"packages = {json.dumps(COMPILER)}", tables=table + tables)
    setuptools = index.wheel(SETUPTOOLS, index.Platform.of(load_stack(stack)))
    stack.with_suffix(".lock").write_text(format_lock(map(pin_of, [fleet.engine, setuptools])))
    if not (fleet.lab.wheelhouse / setuptools.name).exists():
        shutil.copy(setuptools, fleet.lab.wheelhouse)
    return stack


def compilations(fleet):
    logs = "".join(fleet.sh(host, "cat logs/build-*") for host in PAIR)
    return len(re.findall(r"== .* Building fork with \d+ jobs", logs))


def answer(fleet, host):
    return fleet.python(host, fleet.releases(host)[-1], "import fork.native as n; print(n.answer)")


def test_a_fork_compiles_once_for_the_fleet_and_again_only_when_it_changes(fleet):
    repository = fleet.folder / "fork"
    pin = commit(repository, PROJECT)
    git(repository, "tag", "v1")
    native = PROJECT["native.c"]
    changes = {"native.c": (native, native.replace("100", "300"))}
    patch = diff_patch(fleet.folder, "fork", changes, name="c.diff")
    other = fork_stack(fleet, pin, patch + speed_patch(fleet, 2), name="other")
    said = fleet.deploy(fork_stack(fleet, pin, patch), hosts=PAIR, second_stack=other).stdout
    assert said.count("+#define BASE 300") == 1
    assert "compile fork on spark-1" in said and "reuse spark-1's build of fork" in said
    assert [answer(fleet, host) for host in PAIR] == ["320", "320"]
    assert compilations(fleet) == 1

    whoami = "import os, pwd; print('built by', pwd.getpwuid(os.getuid()).pw_name)\n"
    faults = {
        "native.c": native + "#error the kernel is not ready\n",
        "setup.py": whoami + PROJECT["setup.py"],
    }
    broken = commit(repository, faults)
    git(repository, "tag", "--force", "v1")
    fleet.deploy(other, hosts=PAIR)
    assert [answer(fleet, host) for host in PAIR] == ["320", "320"]
    assert compilations(fleet) == 1

    failed = fleet.deploy(fork_stack(fleet, broken), hosts=PAIR, check=False)
    assert failed.returncode == 1
    assert "#error the kernel is not ready" in failed.stdout
    assert f"{fleet.root}/logs/build-" in failed.stdout
    builders = re.findall(r"built by (\S+)", "".join(fleet.sh(host, "cat logs/build-*") for host in PAIR))
    assert set(builders) == {"sparkfleet-build"}
    assert "Traceback (most recent call last):\n  File" not in failed.stdout
    assert [len(fleet.releases(host)) for host in PAIR] == [2, 1]

    newest = fleet.releases("spark-1")[-1]
    theirs = ["releases/0123456789ab", "releases/notes"]
    fleet.sh("spark-1", f"mkdir {' '.join(theirs)} && echo '[]' > releases/notes/release.json")
    fleet.prune("spark-1", newest)
    assert set(fleet.sh("spark-1", "ls -d releases/*").split()) == {newest, *theirs}
    product = json.loads(fleet.sh("spark-1", f"cat {newest}/release.json"))["products"]
    assert set(fleet.sh("spark-1", "ls builds/store").split()) == {pin, *product}
    assert answer(fleet, "spark-1") == "320"


def test_a_release_does_without_exllamav3s_extension_only_where_our_kernel_can_serve(fleet):
    pair, three = HOSTS[:2], HOSTS
    wheels = [write_wheel(fleet.folder, name, "1.0", files) for name, files in kernels.PACKAGES.items()]
    stack = write_stack(fleet.folder, wheels, fleet.lab.wheelhouse, device="cuda")
    for host in three:
        fleet.lab.on(host, f"mkdir -p {kernels.CUDA}/bin && touch {kernels.CUDA}/bin/nvcc")

    def deploy(hosts, check=True, **settings):
        settings |= {"cuda_home": kernels.CUDA, "build_job_gib": 0.1}
        return fleet.deploy(stack, hosts=hosts, check=check, settings=settings)

    def attempts():
        return sum(fleet.sh(host, "cat logs/build-*").count("compiling the extension") for host in three)

    def imports():
        return {fleet.python(host, fleet.releases(host)[0], kernels.IMPORT) for host in three}

    fleet.lab.on("spark-1", "touch", kernels.FUSED_COMPILES)
    neither = deploy(pair, check=False)
    assert neither.returncode == 1
    assert re.search(
        r"Neither .*no such instruction.*spark-2: Compiling the fused", neither.stdout, re.DOTALL
    )
    assert [fleet.releases(host) for host in pair] == [[], []]

    for host in three:
        fleet.lab.on(host, "touch", kernels.FUSED_COMPILES)
    said = deploy(pair).stdout
    assert "no such instruction" in said and "--data sparkfleet_exllamav3_retry=true" in said
    assert "leave out exllamav3's extension, as the other nodes do" in deploy(three).stdout
    said = deploy(three).stdout
    assert "No changes." in said and "--data sparkfleet_exllamav3_retry=true" in said
    (refusal,) = imports()
    assert (attempts(), "did not compile" in refusal) == (2, True)

    refused = deploy(three, check=False, backend="linear")
    assert (refused.returncode, "sparkfleet_backend is linear" in refused.stdout) == (1, True)
    assert imports() == {refusal}

    for host in three:
        fleet.lab.on(host, "touch", kernels.EXTENSION_COMPILES)
    deploy(pair, exllamav3_retry=True)
    assert "spark-3: build release" in deploy(three).stdout
    assert imports() == {"compiled"}


def test_pruning_frees_packages_that_no_release_links_and_they_can_come_back(fleet):
    cached = "cat builds/uv-cache/archive-*/*/engine/same.py"
    old = fleet.stack(name="old")
    fleet.deploy(old, hosts=["spark-1"])
    fleet.engine = write_wheel(fleet.folder, "engine", "2.0", {"engine/same.py": "SAME = 2\n"})
    fleet.deploy(fleet.stack(), hosts=["spark-1"])
    fleet.prune("spark-1", fleet.releases("spark-1")[-1])
    assert fleet.sh("spark-1", cached) == "SAME = 2"

    fleet.deploy(old, hosts=["spark-1"])
    assert fleet.python("spark-1", fleet.releases("spark-1")[-1], "import engine; print(engine.SPEED)") == "1"


def test_a_short_wheelhouse_and_an_unexpected_verdict_stop_the_deploy_before_any_change(fleet):
    wheels = [fleet.engine, write_wheel(fleet.folder, "elsewhere", "1.0", {})]
    stack = write_stack(fleet.folder, wheels, tables=speed_patch(fleet, 2) + 'expect = "not-needed"')
    refused = fleet.deploy(stack, check=False)
    assert refused.returncode != 0
    assert re.search(r"/mirror/wheels lacks .*elsewhere==1.0", refused.stdout)
    assert "change.diff on engine 1.0 is applies, and the stack expects not-needed" in refused.stdout
    assert fleet.lab.on("spark-1", "test", "-e", fleet.root, check=False).returncode == 1


def test_hosts_with_no_index_get_their_release_and_python_from_a_carried_folder(fleet, upstream):
    upstream.offer_python(interpreter("3.12"))
    patch = diff_patch(
        upstream.folder, "engine", {"engine/__init__.py": ("VERSION = '1.0'\n", "PATCHED = 1\n")}
    )
    stack = upstream.write_stack("tiny", upstream.wheels, upstream.sources + patch)
    newer = [upstream.wheels[0], upstream.wheel("helper", "2.0"), upstream.wheels[2]]
    upstream.sparkfleet("stack", "gather", stack, fleet.folder / "gathered")
    disk = (fleet.folder / "gathered").rename(fleet.folder / "a disk")
    shutil.rmtree(upstream.folder / "fork")

    def deploy(stack, hosts, **options):
        # The controller's namespace has no route to the index, which is on this machine's loopback.
        env = {"SPARKFLEET_CACHE": fleet.folder / "empty", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}
        settings = {"supplies": str(disk), "wheelhouse": ""}
        return fleet.deploy(stack, hosts=hosts, settings=settings, env=env, **options).stdout

    said = deploy(stack, PAIR)
    assert re.search(r"spark-1, spark-4: send 5 files .* with Python 3.12.1, from", said)
    assert "uploading slowly" not in said
    code = "import sys, built, engine, forked.inner, tarred\n"
    code += "print(sys.version_info[1], engine.PATCHED, forked.inner.NAME)"
    for host in PAIR:
        assert fleet.python(host, fleet.releases(host)[0], code) == "12 1 inner"

    away = disk.rename(fleet.folder / "unplugged")
    assert "No changes." in deploy(stack, PAIR)
    away.rename(disk)

    stack = upstream.write_stack("tiny", newer, upstream.sources + patch)
    refused = deploy(stack, ["spark-1"], check=False)
    assert "Nothing was changed" in refused and "lacks helper==2.0" in refused
    upstream.sparkfleet("stack", "gather", stack, disk)
    assert "spark-1: send 1 file " in deploy(stack, ["spark-1"])
    newest = fleet.releases("spark-1")[-1]
    assert fleet.python("spark-1", newest, "import helper; print(helper.VERSION)") == "2.0"
    # uv has taken the wheel that stayed for the one that it had unpacked.
    assert fleet.sh("spark-1", "stat -c %h releases/*/venv/lib/*/*/extra/__init__.py").split() == ["3", "3"]
    fleet.prune("spark-1", newest)
    stored = fleet.sh("spark-1", "cd builds/store && ls */*.whl | cut -d/ -f2 | cut -d- -f1,2 | sort")
    assert stored.split() == ["built-1.0", "engine-1.0", "extra-1.0", "helper-2.0"]


def test_a_host_whose_apt_reaches_nothing_is_told_so_before_any_change(fleet):
    stack = fleet.stack(top='packages = ["sl"]')
    variables = {"sparkfleet_stack": str(stack), "sparkfleet_root": fleet.root}
    source = "/etc/apt/sources.list.d/far.list"
    fleet.lab.on("spark-1", f"echo 'deb http://127.0.0.1:9/debian stable main' > {source}")
    options = {"hosts": ["spark-1"], "variables": variables, "check": False}
    said = fleet.lab.deploy("deploys/provision.py", "-y", **options).stdout
    fleet.lab.on("spark-1", "rm", source)
    assert re.search(
        r"Nothing was changed.*\n  spark-1: lacks .*sl, and apt cannot get them: it does not", said
    )
    assert '"Nodes with no internet"' in said and "Unable to locate package sl" in said
    assert fleet.lab.on("spark-1", "test", "-e", fleet.root, check=False).returncode == 1
