"""A script is held to its scratch copy: on this kernel, as root and as an ordinary user."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest

from sparkfleet.patches.confinement import landlock, seatbelt, seccomp, syscalls
from sparkfleet.patches.confinement.broker import Broker
from sparkfleet.patches.confinement.job import Job
from tests.patches.support import CORE, RAISED, make_tree, patches, snapshot, sparkfleet, verdicts
from tests.site.project import Project
from tests.sources.tiny import write_stack, write_wheel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tries Landlock and seccomp")

NOBODY = 65534
HEAD = "import os, subprocess, sys\nfrom pathlib import Path\n"
EDIT = "core.write_text(core.read_text().replace('LIMIT = 1', 'LIMIT = 2'))\n"
FIX = HEAD + "core = Path('pkg/core.py')\n" + EDIT
# Whether these work unconfined depends on the kernel and the file system.
OPTIONAL = {"setxattr", "read file flags", "ptrace", "io_uring", "tcp fast open"}

RUN_ATTEMPTS = """
import json, os, sys
from sparkfleet.patches.kinds.scripts import readable
from sparkfleet.patches.confinement import landlock, runners
from sparkfleet.patches.confinement.job import Job

home, abi, given = sys.argv[1:]
landlock.abi = lambda: int(abi)
job = Job(
    command=[sys.executable, f"{home}/shown/attempts.py", given],
    cwd=f"{home}/scratch",
    env={"PATH": os.defpath},
    time_limit=120,
    output=f"{home}/output",
    writable=[f"{home}/scratch"],
    readable=[*readable.installed(), f"{home}/shown"],
)
(runners.run_confined if int(abi) else runners.run_unconfined)(job)
print(open(job.output).read())
"""

WITHOUT_LANDLOCK = """
import errno, os, sys
from sparkfleet.patches.confinement import seccomp

rules = seccomp.Filter(seccomp.ALLOW)
rules.add(seccomp.returns(errno.ENOSYS), "landlock_create_ruleset")
rules.load()
os.execv(sys.executable, [sys.executable, "-m", "sparkfleet", *sys.argv[1:]])
"""


@dataclass
class Account:
    home: Path
    python: str
    options: dict

    def take_over_home(self):
        for path in [self.home, *self.home.rglob("*")] if "user" in self.options else []:
            os.chown(path, NOBODY, NOBODY, follow_symlinks=False)

    def run(self, *args):
        return subprocess.run([self.python, *map(str, args)], capture_output=True, text=True, **self.options)


@pytest.fixture(scope="module")
def public_install():
    """sparkfleet where anyone can read it. This Python and this checkout may lie in root's home."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("sparkfleet", "sparkfleet_runtime", "click", "packaging", "pyflakes"):
            shutil.copytree(import_module(name).__path__[0], Path(folder, name))
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        yield folder


@pytest.fixture(params=["root", "user"])
def account(request):
    is_root = os.geteuid() == 0
    if request.param == "root" and not is_root:
        pytest.skip("needs root")
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder).resolve()
        if request.param == "root" or not is_root:
            yield Account(home, sys.executable, {"env": {**os.environ, "HOME": folder}})
            return
        python = "/usr/bin/python3"
        if subprocess.run([python, "-c", "import tomllib"]).returncode:
            pytest.skip("needs a system Python of 3.11 or later")
        env = {"HOME": folder, "PATH": os.defpath, "PYTHONPATH": request.getfixturevalue("public_install")}
        yield Account(
            home, python, {"user": NOBODY, "group": NOBODY, "extra_groups": [], "env": env, "cwd": home}
        )


def attempt_everything(account, abi):
    """Which attempts worked, and whether any left a trace. Landlock's version 0 stands for unconfined."""
    home = account.home
    make_tree(
        home, {"shown/file": "text", "shown/spare": "", ".ssh/id": "key", "scratch/a": "", "output": ""}
    )
    shutil.copy(Path(__file__).with_name("attempts.py"), home / "shown")
    with ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        for address in (f"{home}/agent", f"\0{home}/agent"):
            stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        other = stack.enter_context(subprocess.Popen(["sleep", "600"], process_group=0, **account.options))
        stack.callback(other.kill)
        account.take_over_home()
        given = {
            "readable": f"{home}/shown/file",
            "spare": f"{home}/shown/spare",
            "secret": f"{home}/.ssh/id",
            "agent": f"{home}/agent",
            "tcp": tcp.getsockname()[1],
            "udp": udp.getsockname()[1],
            "pid": other.pid,
        }
        before = change_times(home / "shown")
        done = account.run("-c", RUN_ATTEMPTS, home, abi, json.dumps(given))
    assert done.stdout.startswith("{"), done.stdout + done.stderr
    return json.loads(done.stdout), change_times(home / "shown") != before


def change_times(folder):
    return {path: path.lstat().st_ctime_ns for path in [folder, *folder.rglob("*")]}


def test_the_attempts_work_unconfined(account):
    worked, traces = attempt_everything(account, 0)
    assert {name for name in worked if not worked[name]} <= OPTIONAL
    assert traces


# Each version that changes our rules: Ubuntu 22.04 has the first, Debian 12 the second, and 24.04 the fourth.
@pytest.mark.parametrize("abi", [1, 2, 4])
def test_no_attempt_works_confined(account, abi):
    if abi > landlock.abi():
        pytest.skip("this kernel's Landlock is older")
    worked, traces = attempt_everything(account, abi)
    assert [name for name in worked if worked[name]] == []
    assert not traces


def test_a_script_has_the_usual_tools_in_its_copy(account):
    body = f"""
import asyncio, concurrent.futures, getpass, shutil, tempfile
asyncio.run(asyncio.sleep(0))
getpass.getuser()
concurrent.futures.ThreadPoolExecutor().submit(print, "thread").result()
shutil.copytree("pkg", Path(tempfile.mkdtemp(), "backup"))
shutil.copy2(Path(__file__).with_name("new.py"), "pkg")
Path("pkg/empty").touch()
os.truncate("pkg/long", 1)
os.chown("pkg/long", os.getuid(), os.getgid())
child = subprocess.Popen(["sleep", "600"])
child.terminate()
child.wait()
tools = "git apply --check {account.home}/mod/fix.diff; sed -i s/1/2/ pkg/core.py; cp -p pkg/new.py pkg/run"
subprocess.run(["bash", "-ec", tools + "; chmod +x pkg/run; echo ok >> /dev/stderr"], check=True)
os.mkdir("locked")
os.symlink("{account.home}/tree/pkg/core.py", Path.home() / "link")
os.chmod("locked", 0)
os.chmod(Path.home(), 0o500)
"""
    diff = "--- a/pkg/long\n+++ b/pkg/long\n@@ -1 +1 @@\n-\n+x\n"
    make_tree(account.home, {"mod/fix.py": HEAD + body, "mod/new.py": "NEW = 1\n", "mod/fix.diff": diff})
    tree = make_tree(account.home / "tree", {"pkg/core.py": CORE, "pkg/long": "\nrest\n"})
    account.take_over_home()
    done = account.run("-m", "sparkfleet", "patch", "apply", tree, account.home / "mod/fix.py")
    assert "the script ran: thread | ok" in done.stdout, done.stdout + done.stderr
    assert snapshot(tree / "pkg") == {
        "core.py": (RAISED.encode(), 0o644),
        "empty": (b"", 0o644),
        "long": (b"\n", 0o644),
        "new.py": (b"NEW = 1\n", 0o644),
        "run": (b"NEW = 1\n", 0o755),
    }


@pytest.mark.parametrize("command", ["check", "diff", "apply"])
def test_a_fixed_path_is_a_conflict_for_any_user(account, command):
    tree = make_tree(account.home / "tree", {"pkg/core.py": CORE})
    make_tree(account.home, {"fix.py": HEAD + f"core = Path('{tree}/pkg/core.py')\n" + EDIT})
    account.take_over_home()
    before = change_times(tree)
    done = account.run("-m", "sparkfleet", "patch", command, tree, account.home / "fix.py")
    assert done.returncode == 1
    assert f"{tree}/pkg/core.py in the real tree" in done.stdout + done.stderr
    assert change_times(tree) == before


@pytest.mark.parametrize(
    "body",
    [
        "try:\n    core.write_text('')\nexcept OSError:\n    print('skipping')\n",
        "subprocess.run(['sed', '-i', 's/1/2/', core])\n",
        "subprocess.run(['chmod', '600', core])\n",
        "subprocess.run(['rm', core])\n",
        "Path('pkg/new.py').touch()\nsubprocess.run(['mv', 'pkg/core.py', core])\n",
        "for core in Path(os.getenv('VIRTUAL_ENV', '.')).glob('*/pkg/core.py'):\n    " + EDIT,
    ],
    ids=["hides-the-error", "sed", "chmod", "rm", "also-changes-its-copy", "virtual-env"],
)
def test_a_script_that_hides_its_refusal_is_a_conflict_too(root, save, monkeypatch, body):
    monkeypatch.setenv("VIRTUAL_ENV", str(root.parent))
    script = save("fix.py", HEAD + f"core = Path('{root}/pkg/core.py')\n" + body)
    before = change_times(root)
    [entry] = patches("check", root, script)
    assert entry["verdict"] == "conflict" and "sys.argv[1]" in entry["reason"]
    assert change_times(root) == before


@pytest.mark.parametrize("site", ["/usr/lib/python3/dist-packages", "/opt/venv/lib/python3.12/site-packages"])
def test_a_containers_path_leads_to_the_copy_for_any_user(account, site):
    """The first is also where the system's Python has its own packages."""
    files = {
        "mod/run.sh": f"set -e\npython3 step.py\ncp new.py {site}/pkg/\n",
        "mod/step.py": HEAD + f"core = Path('{site}/pkg/core.py')\n" + EDIT,
        "mod/new.py": "NEW = 1\n",
        "tree/pkg/core.py": CORE,
    }
    make_tree(account.home, files)
    account.take_over_home()
    done = account.run("-m", "sparkfleet", "patch", "apply", account.home / "tree", account.home / "mod")
    assert done.returncode == 0, done.stdout + done.stderr
    expected = {"core.py": (RAISED.encode(), 0o644), "new.py": (b"NEW = 1\n", 0o644)}
    assert snapshot(account.home / "tree/pkg") == expected
    assert not Path(site, "pkg").exists()


@pytest.mark.parametrize("call", ["os.path.exists", "open"])
def test_a_script_that_misses_the_package_at_a_fixed_path_is_a_conflict(root, save, tmp_path, call):
    path = tmp_path / "elsewhere/pkg/core.py"
    [entry] = patches("check", root, save("fix.py", f"import os\n{call}('{path}')\n"))
    assert entry["verdict"] == "conflict" and f"looked for the package at {path}" in entry["reason"]


def test_a_script_that_wants_the_network_is_a_conflict_that_says_so(root, save):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        script = save("fix.py", f"import socket\nsocket.socket().connect_ex({address})\n" + FIX)
        [entry] = patches("check", root, script)
    assert entry["verdict"] == "conflict"
    assert f"reach 127.0.0.1:{address[1]}, and scripts have no network" in entry["reason"]


def test_a_script_may_use_sparkfleets_libraries(root, save):
    imports = "import importlib.metadata, numpy, yaml\nfrom pip._vendor import urllib3\n"
    script = save("fix.py", imports + "list(importlib.metadata.distributions())\n" + FIX)
    assert patches("check", root, script)[0]["reason"] == "the script ran"


@pytest.mark.parametrize(
    ("script", "secret", "text", "mode"),
    [
        ("mod/fix.py", ".ssh/id_ed25519", "s3cret", 0o600),
        ("fix.py", "notes.txt", "s3cret", 0o644),
        ("lab/fix.py", "lab/inventories/lab.py", "s3cret", 0o644),
        ("lab/inventories/fix.py", "lab/inventories/hosts.yml", "s3cret", 0o644),
        ("lab/inventories/stacks/fix.py", "lab/inventories/lab/group_vars/all.yml", "s3cret", 0o644),
        ("mod/fix.py", "mod/.env", "s3cret", 0o644),
        ("mod/fix.py", "mod/vault_pass.txt", "s3cret", 0o644),
        ("mod/fix.py", "mod/mine", "s3cret", 0o600),
        ("mod/fix.py", "mod/all.yml", "$ANSIBLE_VAULT;1.1;AES256\ns3cret", 0o644),
    ],
)
def test_secrets_near_a_script_stay_closed(root, tmp_path, monkeypatch, script, secret, text, mode):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    make_tree(home, {script: f"print(open('{home / secret}').read())\n", secret: text})
    (home / secret).chmod(mode)
    [entry] = patches("check", root, home / script)
    assert entry["verdict"] == "conflict" and f"tried to read {home / secret}" in entry["reason"]


def test_a_script_reads_its_own_folder_but_cannot_write_there(root, save):
    save("data/tokenizer.json", "2")
    body = "core.write_text('LIMIT = ' + (Path(__file__).parent / 'data/tokenizer.json').read_text())\n"
    assert verdicts("check", root, save("fix.py", HEAD + "core = Path('pkg/core.py')\n" + body)) == [
        "applies"
    ]
    script = save("log.py", FIX + "Path(__file__).with_suffix('.log').touch()\n")
    assert "$TMPDIR" in patches("check", root, script)[0]["reason"]
    assert not script.with_suffix(".log").exists()


def test_a_script_ends_when_sparkfleet_is_killed(root, save, tmp_path):
    script = save("slow.py", "import os, time\nos.symlink(str(os.getpid()), 'pid')\ntime.sleep(600)\n")
    command = [sys.executable, "-m", "sparkfleet", "patch", "check", root, script, "--timeout", "600"]
    deadline = time.monotonic() + 60
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)}) as process:
        try:
            while not (links := [p for p in tmp_path.glob("*/container/**/*-packages/*") if p.name == "pid"]):
                assert time.monotonic() < deadline
                time.sleep(0.05)
        finally:
            process.kill()
    while Path("/proc", links[0].readlink()).exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def without_landlock(*args, allowed=""):
    env = {**os.environ, "SPARKFLEET_UNCONFINED_SCRIPTS": str(allowed)}
    command = [sys.executable, "-c", WITHOUT_LANDLOCK, *map(str, args)]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_without_confinement_only_a_script_that_is_allowed_by_name_runs(root, save):
    script = save("fix.py", FIX)
    for allowed in ("", script.parent, save("other/fix.py", FIX)):
        done = without_landlock("patch", "apply", root, script, allowed=allowed)
        assert done.returncode == 1 and "no Landlock" in done.stderr
        assert done.stderr.endswith(f"{script}\n") and "export SPARKFLEET_UNCONFINED_SCRIPTS=" in done.stderr
    own_grant = f"SPARKFLEET_UNCONFINED_SCRIPTS={script}"
    assert without_landlock("patch", "apply", root, script, "--env", own_grant).returncode == 1
    assert (root / "pkg/core.py").read_text() == CORE
    assert without_landlock("patch", "apply", root, script, allowed=script).returncode == 0
    assert (root / "pkg/core.py").read_text() == RAISED


def test_an_allowed_script_is_still_kept_from_the_real_tree_by_its_python(root, save):
    script = save("fix.py", f"try:\n    open('{root}/pkg/core.py', 'w')\nexcept OSError:\n    pass\n")
    assert "in the real tree" in without_landlock("patch", "check", root, script, allowed=script).stdout
    assert (root / "pkg/core.py").read_text() == CORE


def test_an_allowed_folder_is_led_to_the_copy_without_a_supervisor(root, save):
    folder = save("mod/run.sh", "sed -i s/1/2/ /opt/venv/lib/python3.12/site-packages/pkg/core.py\n").parent
    assert without_landlock("patch", "apply", root, folder, allowed=folder).returncode == 0
    assert (root / "pkg/core.py").read_text() == RAISED


def test_an_allowed_script_is_confined_wherever_that_is_possible(root, save, monkeypatch):
    script = save("fix.py", HEAD + f"subprocess.run(['rm', '{root}/pkg/core.py'])\n")
    monkeypatch.setenv("SPARKFLEET_UNCONFINED_SCRIPTS", str(script))
    assert sparkfleet("patch", "check", root, script).exit_code == 1
    assert (root / "pkg/core.py").exists()


def test_libseccomp_knows_every_call_that_we_name():
    """A misspelt name would be skipped in silence, like a call that an architecture lacks."""
    broker = Broker(Job([], "", {}, 1, "", [], []))
    names = [*syscalls.HARMLESS, *syscalls.ATTRIBUTES, *broker.calls]
    assert [name for name in names if seccomp.number_of(name) == -1] == []


def test_a_path_stays_text_in_the_profile_for_macos():
    job = Job([], "", {}, 1, "/out", ['/tmp/a") (allow default) ("\\'], [])
    assert '(subpath "/tmp/a\\") (allow default) (\\"\\\\"))\n' in seatbelt.profile(job)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "sparkfleet stack check {}",
        "sparkfleet bump engine==1.0 --stack {}",
        "pyinfra plain.py patch.py --dry",
    ],
)
def test_a_stacks_script_is_confined_whatever_plans_it(tmp_path, monkeypatch, command):
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "cache"))
    lab = Project(tmp_path)
    lab.env |= {"SPARKFLEET_CACHE": str(tmp_path / "cache"), "PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}
    lab.env |= {"PIP_FIND_LINKS": str(tmp_path), "UV_FIND_LINKS": str(tmp_path), "UV_NO_INDEX": "1"}
    wheel = write_wheel(tmp_path, "engine", "1.0", {"engine/__init__.py": "", "engine/core.py": CORE})
    mine = tmp_path / "mine"
    folder = make_tree(tmp_path / "stacks", {"fix.py": HEAD + f"subprocess.run(['rm', '{mine}'])\n"})
    stack = write_stack(folder, [wheel], tables='[[patches]]\npath = "fix.py"\nsource = "engine"\n')
    lab.write(
        {
            "mine": "text",
            "config.py": "from tests.site import pretend_nodes\npretend_nodes.install()\n",
            "plain.py": f'sparks = (["n1", "n2", "n3", "n4"], {{"sparkfleet_stack": "{stack}"}})\n',
            "patch.py": "from sparkfleet import patches\n"
            "from sparkfleet.release.apply import apply\n"
            "apply(patches.series)\n",
        }
    )
    imports = f"{lab.env.get('PYTHONPATH', '')}:{Path(__file__).parents[2]}"
    done = lab.run(*command.format(stack).split(), PYTHONPATH=imports)
    assert done.returncode == 1
    assert f"tried to write {mine}" in done.stdout + done.stderr
    assert mine.exists()
