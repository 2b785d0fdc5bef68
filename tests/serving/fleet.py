"""Sandbox hosts that serve, through the real deploys.

Tests that share a fleet call `fleet.save()` once it is set up, and `fleet.reset()` before each test.
"""

import json
import shlex
import shutil
import subprocess
import zipfile
from pathlib import Path

from sparkfleet.packages.archives import fetch
from sparkfleet.site import engine_flags
from sparkfleet.site.stack import load_stack
from sparkfleet.synth import synthesize
from tests.sandbox.lab import PROJECT, wait_until
from tests.serving.baseline import Baseline
from tests.sources.tiny import diff_patch, write_stack, write_wheel

HOSTS = ("spark-1", "spark-2", "spark-3", "spark-4")
PAIR = HOSTS[:2]
CLI = "vllm/entrypoints/cli/__init__.py"  # Every rank imports it.
# The stand-in has neither torch nor a model to try.
VARIABLES = {"sparkfleet_skip_checks": ["backend", "all-reduce", "engine"], "sparkfleet_hang_timeout": 10}


def engine_text(fork_flags=()):
    """The stand-in, with the real vLLM's flags and with those of a fork, which take one value each."""
    _, *rows = (line.split() for line in engine_flags.TABLE.read_text().splitlines() if line[0] != "#")
    rows += [["1", name] for name in fork_flags]
    return Path(__file__).with_name("engine.py").read_text().replace("FLAGS = []", f"FLAGS = {rows}")


ENGINE = engine_text()


def standin_stack(folder, wheelhouse, version="1.0", **options):
    folder = Path(folder, version)
    files = {"vllm/__init__.py": ENGINE, "vllm/tuning.py": "BLOCK = 64\n"}
    wheel = write_wheel(folder, "vllm", version, files, scripts={"vllm": "vllm:main"})
    return write_stack(folder, [wheel], wheelhouse, **options)


def stack_with(folder, additions):
    """The sandbox stack with one more patch, which adds a text to each of these files of vLLM."""
    shutil.copytree(PROJECT / "inventories/stacks", folder, dirs_exist_ok=True)
    stack = folder / "sandbox.toml"
    wheel = fetch(load_stack(stack), "vllm")
    changes = {}
    for path, text in additions.items():
        before = zipfile.Path(wheel, path).read_text()
        changes[path] = (before, before + text)
    stack.write_text(f"{stack.read_text()}\n{diff_patch(folder, 'vllm', changes)}")
    return str(stack)


class Fleet:
    def __init__(self, lab, root="/opt/sparkfleet", project=PROJECT):
        self.lab, self.root, self.project = lab, root, project
        self._baselines = []
        self.members = None  # the names that the inventory lists, if not all
        self.clusters = {}  # variables, by host

    def deploy(self, name, *args, check=True, ask=None, hosts=None, stderr=subprocess.STDOUT, **settings):
        """Keywords are settings, without their prefix. `ask` is what to type, in place of -y."""
        options = {
            "hosts": hosts or self.members,
            "variables": {f"sparkfleet_{key}": value for key, value in settings.items()},
            "host_variables": self.clusters,
            "stderr": stderr,
            "cwd": self.project,
        }
        yes = ["-y"] if ask is None else []
        return self.lab.deploy(f"deploys/{name}.py", *yes, *args, check=check, input=ask or "", **options)

    def use(self, **settings):
        self.lab.variables |= {f"sparkfleet_{key}": value for key, value in settings.items()}

    def save(self, **options):
        """Returns the present files and settings as a baseline. The first is the default of `reset`."""
        self._baselines.append(Baseline(self, **options))
        return self._baselines[-1]

    def reset(self, baseline=None):
        """Returns the fleet, as it was at the baseline. If it served then, it serves now."""
        self.members = None
        (baseline or self._baselines[0]).restore()
        return self

    def pids(self, hosts=None):
        """By default, those on all of the lab's hosts."""
        hosts = hosts or [host.name for host in self.lab.hosts]
        show = "systemctl show --property=MainPID --value sparkfleet-serve"
        return [int(self.lab.on(host, show).stdout) for host in hosts]

    def state(self, host="spark-1"):
        return json.loads(self.lab.on(host, "cat", f"{self.root}/state.json").stdout)

    def watch(self, host="spark-1"):
        return json.loads(self.lab.on(host, "cat /run/sparkfleet/watch.json", check=False).stdout or "{}")

    def request(self, body=None, path="/v1/completions", timeout=5, host="spark-1"):
        """The reply, or None if there is no good one."""
        body = json.dumps(body or {"model": "glm-5.3-flash", "prompt": "Hi", "max_tokens": 1})
        curl = f"curl -sf --max-time {timeout} --json {shlex.quote(body)} http://127.0.0.1:8000{path}"
        done = self.lab.on(host, curl, check=False)
        return None if done.returncode else json.loads(done.stdout)

    def version(self):
        """Of the stand-in that answers."""
        reply = self.request()
        return reply and reply["choices"][0]["text"]

    def await_restart(self, before, timeout=90, hosts=None):
        def restarted():
            fresh = all(new not in (0, old) for new, old in zip(self.pids(hosts), before, strict=True))
            return fresh and self.watch().get("phase") == "serving"

        wait_until(restarted, timeout)

    def await_request(self):
        """Until a request that another thread sends has reached the engine."""
        curl = "curl -s 127.0.0.1:8000/sparkfleet/requests"
        wait_until(lambda: json.loads(self.lab.on("spark-1", curl).stdout)["running"])

    def mixed(self):
        """What the stand-in noted if ranks of different deployments ever met."""
        return self.lab.on("spark-1", "cat", f"{self.root}/cache/mixed", check=False).stdout


def small_model(folder):
    """The stand-in reads no weights, so a tenth of the sandbox's model will do."""
    return str(synthesize(Path(folder, "small-model"), experts=8))


def standin_fleet(new_lab, folder, root="/opt/sparkfleet", hosts=2):
    """Bare hosts, set to serve version 1.0 of the stand-in. A pair costs half of what four do."""
    fleet = Fleet(new_lab(hosts, variables=VARIABLES), root)
    fleet.use(stack=str(standin_stack(folder, fleet.lab.wheelhouse)), model=small_model(folder), root=root)
    return fleet


def served_fleet(new_lab, folder):
    """It serves version 1.0, which is its baseline. `fleet.stack(version)` makes another."""
    fleet = standin_fleet(new_lab, folder)
    fleet.stack = lambda version: str(standin_stack(folder, fleet.lab.wheelhouse, version))
    fleet.deploy("serve")
    fleet.save()
    return fleet
