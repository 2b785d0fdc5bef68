"""The role in serve.py and status.py, on one cluster."""

import json
import subprocess
from types import SimpleNamespace

import pytest

from sparkfleet_runtime.node.files import sha256
from tests.fusions import standins
from tests.serving.fleet import HOSTS, standin_fleet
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
BACKEND = """
import shutil
def build_wheel(folder, *_):
    open("/var/tmp/attempts", "a").write("x")
    open("/etc/llvm")
    return shutil.copy("triton-3.7-py3-none-any.whl", folder).rpartition("/")[2]
"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.fixture(scope="module")
def failed(new_module_lab, tmp_path_factory):
    """Hosts that serve, where Triton's build has failed once."""
    folder = tmp_path_factory.mktemp("fusions")
    fleet = standin_fleet(new_module_lab, folder, ROOT)
    fleet.wheel = write_wheel(folder / "triton", "triton", "3.7", TRITON)
    triton = commit(folder / "triton", {"pyproject.toml": PROJECT, "backend.py": BACKEND})
    gems = commit(folder / "gems", {f"src/{path}": text for path, text in standins.FLAGGEMS.items()})
    tables = f'[sources.flaggems]\ngit = "gems"\ncommit = "{gems}"\nsubdirectory = "src"\nbuild = false\n'
    tables += f'[sources.triton]\ngit = "triton"\ncommit = "{triton}"\n'
    wheels = [write_wheel(folder, "transformers", "0.1", TRANSFORMERS)]
    stack = write_stack(folder, wheels, fleet.lab.wheelhouse, name="side", tables=tables)
    fleet.use(fusions=True, fusions_stack=str(stack), build_job_gib=0.1)
    said = fleet.deploy("serve").stdout
    return SimpleNamespace(fleet=fleet, said=said, baseline=fleet.save())


@pytest.fixture(scope="module")
def retried(failed):
    """The same after a retry that builds it, with another verdict on each host."""
    fleet = failed.fleet.reset(failed.baseline)
    for host in HOSTS:
        fleet.lab.on(host, "touch /etc/llvm")
    will_find(fleet, "spark-1", "verified", 1.2)
    will_find(fleet, "spark-2", "verified", 0.9)
    will_find(fleet, "spark-3", "active")
    before = fleet.pids()
    said = fleet.deploy("serve", "--data", "sparkfleet_fusions_retry=true").stdout
    return SimpleNamespace(said=said, ranks_before=before, ranks_after=fleet.pids(), baseline=fleet.save())


@pytest.fixture
def fleet(failed, retried):
    return failed.fleet.reset(retried.baseline)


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
    assert "Fusions on spark-1, spark-2, spark-3, spark-4: the build failed" in failed.said
    assert "/etc/llvm" in failed.said
    assert fleet.version() == "1.0"
    second = fleet.deploy("serve").stdout
    assert "No changes" in second
    assert "sparkfleet_fusions_retry=true" in second
    assert attempts(fleet) == 1
    node = status(fleet)[2]
    assert (node["values"]["fusions"], node["marked"]) == ("failed", ["fusions"])
    assert "/etc/llvm" in node["details"]["fusions"]


def test_a_retry_compiles_once_and_only_a_gain_is_switched_on(fleet, retried):
    assert "Fusions on spark-4: they stay off: this Triton has no CPU backend" in retried.said
    assert (attempts(fleet), switching_on(fleet)) == (2, ["spark-1"])
    assert retried.ranks_after == retried.ranks_before
    cells = [node["values"]["fusions"] for node in status(fleet)]
    assert cells == ["verified 1.20x", "off, slower 0.90x", "off, wrong", "off, installed"]


def test_a_wheel_replaces_the_source_and_a_crash_leaves_them_off(fleet):
    fleet.use(fusions_triton_wheel=str(fleet.wheel), fusions_triton_sha256=sha256(fleet.wheel))
    fleet.lab.on("spark-1", "echo 'os.kill(os.getpid(), 4)' > /etc/verify.py")
    will_find(fleet, "spark-2", "verified", 1.1)
    assert "Fusions on spark-1: they stay off: verify was killed by SIGILL" in fleet.deploy("serve").stdout
    assert (attempts(fleet), switching_on(fleet)) == (2, ["spark-2"])


def test_switching_off_leaves_scripts_their_python(fleet):
    assert "spark-1: switch the fusions off" in fleet.deploy("serve", fusions=False).stdout
    assert switching_on(fleet) == []
