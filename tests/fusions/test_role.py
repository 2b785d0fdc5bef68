"""The role in serve.py and status.py, on one cluster."""

import json
import re
import subprocess
from types import SimpleNamespace

import pytest

from sparkfleet.sandbox.image import Image
from sparkfleet_runtime.node.files import sha256
from tests.fusions import standins
from tests.sandbox.lab import wait_until
from tests.serving.fleet import HOSTS, PAIR, standin_fleet, standin_stack
from tests.sources.repositories import commit
from tests.sources.tiny import write_stack, write_wheel

ROOT = "/srv/a root"
# verify needs torch, so a host can be told what it would find. test_verify.py runs it for real.
TRANSFORMERS = {
    "transformers/models/llama/modeling_llama.py": "",
    "told.pth": "import told\n",
    "told.py": """
import os, sys
if "verify" in sys.orig_argv and os.path.exists("/etc/verify.py"):
    exec(open("/etc/verify.py").read())
    os._exit(0)
""",
}
TRITON = {"triton/__init__.py": "", "triton/backends.py": "backends = {'nvidia': None}\n"}
# Like Triton's, it downloads into TRITON_HOME and then runs ninja. The last object waits for /etc/hold.
BACKEND = """
import json, os, pathlib, shutil, subprocess
def build_wheel(folder, *_):
    open("/var/tmp/attempts", "a").write("x")
    json.dump(dict(os.environ), open("/var/tmp/variables", "w"))
    print("The proxy is", os.environ.get("https_proxy"))
    llvm = pathlib.Path(os.environ["TRITON_HOME"], "llvm")
    if not llvm.exists():
        shutil.copy("/etc/llvm", llvm)
        open("/var/tmp/made", "a").write("llvm ")
    subprocess.run(["git", "--version"], check=True)
    subprocess.run(["ninja"], check=True)
    return shutil.copy("triton-3.7-py3-none-any.whl", folder).rpartition("/")[2]
"""
NINJA = """
rule compile
  command = $before printf '$out ' >> /var/tmp/made && touch $out
build a.o: compile
build b.o: compile a.o
build c.o: compile b.o
  before = while [ -e /etc/hold ]; do sh /etc/hold || exit; sleep 0.2; done;
"""
UNIT = "sparkfleet-fusions"
GIB = 1 << 30
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.fixture(scope="module")
def failed(new_module_lab, tmp_path_factory):
    """Hosts that serve, where Triton's build has failed once."""
    folder = tmp_path_factory.mktemp("fusions")
    Image().offer(["git", "ninja-build"])
    fleet = standin_fleet(new_module_lab, folder, ROOT, hosts=4)
    fleet.wheel = write_wheel(folder / "triton", "triton", "3.7", TRITON)
    triton = commit(
        folder / "triton", {"pyproject.toml": PROJECT, "backend.py": BACKEND, "build.ninja": NINJA}
    )
    gems = commit(folder / "gems", {f"src/{path}": text for path, text in standins.FLAGGEMS.items()})
    tables = f'[sources.flaggems]\ngit = "gems"\ncommit = "{gems}"\nsubdirectory = "src"\nbuild = false\n'
    tables += f'[sources.triton]\ngit = "triton"\ncommit = "{triton}"\n'
    wheels = [write_wheel(folder, "transformers", "0.1", TRANSFORMERS)]
    stack = write_stack(
        folder, wheels, fleet.lab.wheelhouse, name="side", top='packages = ["ninja-build"]', tables=tables
    )
    fleet.use(fusions=True, fusions_stack=str(stack), build_job_gib=0.1)
    said = fleet.deploy("serve").stdout
    await_builds(fleet)
    return SimpleNamespace(fleet=fleet, said=said, baseline=fleet.save())


@pytest.fixture(scope="module")
def retried(failed):
    """The same after retries on one host and then on all, with another verdict on each."""
    fleet = failed.fleet.reset(failed.baseline)
    for host in HOSTS:
        fleet.lab.on(host, "touch /etc/llvm")
    will_find(fleet, "spark-1", "verified", 1.2)
    will_find(fleet, "spark-2", "verified", 0.9)
    will_find(fleet, "spark-3", "active")
    before = fleet.pids()
    fleet.deploy("provision", "--data", "sparkfleet_fusions_retry=true", "--limit=spark-1")
    await_builds(fleet)
    fleet.deploy("serve", "--data", "sparkfleet_fusions_retry=true")
    await_builds(fleet)
    return SimpleNamespace(ranks_before=before, ranks_after=fleet.pids(), baseline=fleet.save())


@pytest.fixture
def fleet(failed, retried):
    return failed.fleet.reset(retried.baseline)


@pytest.fixture
def building(failed):
    """Two of the hosts that serve are in the middle of Triton's build, and the deploy has returned."""
    fleet = failed.fleet.reset(failed.baseline)
    fleet.clusters = {host: {"sparkfleet_fusions": False} for host in HOSTS[2:]}
    fleet.use(python_mirror="https://me:mirror-secret@mirror.invalid/")
    for host in PAIR:
        fleet.lab.on(host, "touch /etc/llvm /etc/hold")
        fleet.lab.on(host, "echo https_proxy=http://me:proxy-secret@proxy.invalid > /etc/proxy")
        fleet.lab.on(host, "echo 'Defaults env_file=/etc/proxy' > /etc/sudoers.d/proxy")
        will_find(fleet, host, "verified", 1.2)
    fleet.deploy("serve")
    await_compilers(fleet)
    yield fleet
    fleet.clusters = {}
    for host in PAIR:
        fleet.lab.on(host, f"systemctl stop {UNIT}; umount --lazy /proc/meminfo", check=False)


def await_builds(fleet):
    def have_ended():
        return all(unit(fleet, host)["ActiveState"] == "inactive" for host in HOSTS)

    wait_until(have_ended, timeout=180)


def compiler(fleet, host):
    """The process id of the one that is held."""
    return fleet.lab.on(host, "pgrep", "--oldest", "-f", "^/bin/sh -c while", check=False).stdout.strip()


def await_compilers(fleet, earlier=("", "")):
    for host, pid in zip(PAIR, earlier, strict=True):
        wait_until(lambda host=host, pid=pid: compiler(fleet, host) not in ("", pid), timeout=180)
    return [compiler(fleet, host) for host in PAIR]


def unit(fleet, host):
    shown = fleet.lab.on(host, "systemctl", "show", UNIT).stdout
    return dict(line.split("=", 1) for line in shown.splitlines())


def read(fleet, host, path):
    return fleet.lab.on(host, "cat", path, check=False).stdout


def leave_free(fleet, host, size):
    edit = f"s/^MemAvailable:.*/MemAvailable: {size >> 10:20} kB/"
    fleet.lab.on(host, f"sed '{edit}' /proc/meminfo > /run/next && cat /run/next 1<> /run/memory")
    fleet.lab.on(host, "mountpoint /proc/meminfo || mount --bind /run/memory /proc/meminfo")


def will_find(fleet, host, state, ratio=None):
    report = json.dumps({"state": state, "reason": f"found on {host}.", "speed_ratio": ratio})
    fleet.lab.on(host, "cat > /etc/verify.py", input=f"print({report!r}, flush=True)")


def switching_on(fleet):
    """The hosts where importing the model code tries to, which with this Triton ends in a message."""
    argv = f"{ROOT}/fusions/current/bin/python", "-c", "import transformers.models.llama.modeling_llama"
    return [host for host in HOSTS if "no CPU backend" in fleet.lab.on(host, *argv).stderr]


def attempts(fleet):
    return sum(len(fleet.lab.on(host, "cat /var/tmp/attempts", check=False).stdout) for host in HOSTS)


def status(fleet):
    done = fleet.deploy("status", "--json", check=False, stderr=subprocess.PIPE)
    (cluster,) = json.loads(done.stdout)["clusters"]
    assert cluster["drift"] == []
    return cluster["nodes"]


def test_a_failed_build_is_told_and_not_repeated_and_serving_goes_on(failed):
    fleet = failed.fleet.reset(failed.baseline)
    assert "Fusions on spark-1, spark-2, spark-3, spark-4: they build in the background" in failed.said
    assert fleet.version() == "1.0"
    second = fleet.deploy("serve").stdout
    assert "No changes" in second
    assert "sparkfleet_fusions_retry=true" in second
    assert "the build failed" in second
    assert attempts(fleet) == 4
    node = status(fleet)[2]
    assert (node["values"]["fusions"], node["marked"]) == ("failed", ["fusions"])
    assert "/etc/llvm" in node["details"]["fusions"]


def test_a_compiled_triton_is_lent_and_only_a_gain_is_switched_on(fleet, retried):
    assert (attempts(fleet), switching_on(fleet)) == (5, ["spark-1"])
    assert retried.ranks_after == retried.ranks_before
    nodes = status(fleet)
    assert "they stay off: this Triton has no CPU backend" in nodes[3]["details"]["fusions"]
    cells = [node["values"]["fusions"] for node in nodes]
    assert cells == ["verified 1.20x", "off, slower 0.90x", "off, wrong", "off, installed"]


def test_a_wheel_replaces_the_source_and_a_crash_leaves_them_off(fleet):
    fleet.use(fusions_triton_wheel=str(fleet.wheel), fusions_triton_sha256=sha256(fleet.wheel))
    fleet.lab.on("spark-1", "echo 'os.kill(os.getpid(), 4)' > /etc/verify.py")
    will_find(fleet, "spark-2", "verified", 1.1)
    fleet.deploy("serve")
    await_builds(fleet)
    assert "they stay off: verify was killed by SIGILL" in status(fleet)[0]["details"]["fusions"]
    assert (attempts(fleet), switching_on(fleet)) == (5, ["spark-2"])


def test_switching_off_leaves_scripts_their_python(fleet):
    assert "spark-1: switch the fusions off" in fleet.deploy("serve", fusions=False).stdout
    assert switching_on(fleet) == []


def test_a_build_under_way_is_healthy_and_small_and_shows_no_secret(building):
    fleet = building
    done = fleet.deploy("status")
    assert re.search(r"spark-1 .* building 2/3 ", done.stdout)
    assert "fusions on spark-1, spark-2: the build is under way: Building triton with" in done.stdout
    pid = compiler(fleet, "spark-2")
    assert f"{UNIT}.service" in read(fleet, "spark-2", f"/proc/{pid}/cgroup")
    assert read(fleet, "spark-2", f"/proc/{pid}/oom_score_adj") == "1000\n"
    priorities = fleet.lab.on("spark-2", f"ps -o nice= {pid}; ionice -p {pid}").stdout
    assert priorities.split() == ["19", "idle"]

    variables = json.loads(read(fleet, "spark-2", "/var/tmp/variables"))
    assert variables["TRITON_APPEND_CMAKE_ARGS"] == "-DTRITON_BUILD_UT=OFF"
    assert (variables["TRITON_PARALLEL_LINK_JOBS"], variables["TRITON_HOME"]) == ("1", f"{ROOT}/builds/home")
    assert "proxy-secret" in variables["https_proxy"]
    assert "mirror-secret" not in str(variables)
    places = f"/etc/systemd /run/systemd/system.control /run/sparkfleet '{ROOT}/logs'"
    everything = f"journalctl; systemctl show {UNIT}; ps -eww -o args; find {places} -type f -exec cat {{}} +"
    shown = fleet.lab.on("spark-2", everything).stdout
    assert "The proxy is http://****@proxy.invalid" in shown
    assert not re.search("(proxy|mirror)-secret", shown)
    assert fleet.lab.on("spark-2", "stat", "-c%a", f"{ROOT}/secrets/fusions-build.json").stdout == "600\n"


def test_a_build_outlasts_a_kill_a_reboot_and_an_upgrade_and_makes_nothing_twice(building, tmp_path):
    fleet = building
    pids = await_compilers(fleet)
    fleet.lab.on("spark-1", "pkill", "-KILL", "-x", "ninja")
    fleet.lab.on("spark-2", "systemctl", "kill", "--signal=KILL", UNIT)
    pids = await_compilers(fleet, pids)

    # The rank that starts on spark-1 sends its build away too.
    ranks = fleet.pids()
    fleet.lab.reboot("spark-2")
    fleet.await_restart(ranks[:1], hosts=HOSTS[:1], timeout=180)
    await_compilers(fleet, [pids[0], ""])

    # This takes the lock, prunes the store, and replaces the order.
    stack = standin_stack(tmp_path, fleet.lab.wheelhouse, "2.0")
    fleet.use(stack=str(stack))
    fleet.clusters["spark-2"] = {"sparkfleet_build_job_gib": 0.2}
    assert "spark-2: build and verify the fusions" in fleet.deploy("upgrade").stdout
    assert fleet.version() == "2.0"
    assert "Waiting for a deploy to end" in fleet.lab.on("spark-1", "journalctl", "-u", UNIT).stdout

    for host in PAIR:
        fleet.lab.on(host, "rm /etc/hold")
    await_builds(fleet)
    assert [read(fleet, host, "/var/tmp/made") for host in PAIR] == ["llvm a.o b.o c.o "] * 2
    assert [node["values"]["fusions"] for node in status(fleet)] == ["verified 1.20x"] * 2 + ["off"] * 2
    assert not fleet.lab.on("spark-1", "find", f"{ROOT}/builds/work/fusions", "-mindepth", "1").stdout
    assert not read(fleet, "spark-1", f"{ROOT}/secrets/fusions-build.json")


def test_a_build_gives_way_and_keeps_to_the_spare_memory_and_ends_when_it_is_switched_off(building):
    fleet = building
    # With nothing serving, as after provision.py, its cap is nearly all the memory.
    pids = await_compilers(fleet)
    fleet.deploy("stop")
    pids = await_compilers(fleet, pids)
    fleet.deploy("serve")
    assert fleet.version() == "1.0"
    pids = await_compilers(fleet, pids)

    # An error after an interruption may come from an object that was cut short.
    fleet.lab.on("spark-2", "chmod 666 /etc/hold; echo ': > /etc/hold; exit 1' > /etc/hold")
    await_compilers(fleet, ["", pids[1]])
    assert read(fleet, "spark-2", "/var/tmp/made") == "llvm a.o b.o a.o b.o "

    leave_free(fleet, "spark-1", GIB)
    wait_until(lambda: "of memory beside" in read(fleet, "spark-1", "/run/sparkfleet/fusions-build.json"))
    assert not compiler(fleet, "spark-1")

    leave_free(fleet, "spark-1", 4 * GIB + (200 << 20))
    await_compilers(fleet)
    assert unit(fleet, "spark-1")["MemoryMax"] == str(200 << 20)
    greedy = "python3 -c 'import time; taken = b\"x\" * (250 << 20); time.sleep(600)'"
    fleet.lab.on("spark-1", "cat > /etc/hold", input=greedy)
    wait_until(lambda: unit(fleet, "spark-1")["ActiveState"] == "inactive", timeout=180)
    assert "killed 6 times, most likely for lack of memory" in read(
        fleet, "spark-1", f"{ROOT}/fusions/outcome.json"
    )

    assert "spark-1, spark-2: end the fusions' build" in fleet.deploy("serve", fusions=False).stdout
    for host in PAIR:
        assert not compiler(fleet, host)
        left = fleet.lab.on(
            host, f"cd '{ROOT}' && find builds/work/fusions fusions secrets -mindepth 1"
        ).stdout
        assert set(left.split()) <= {"fusions/outcome.json"}
