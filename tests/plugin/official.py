"""Runs Python against the official vLLM release that the gb10 stack pins, with our plugin installed.

    names = official.run("import vllm.envs; result = [n for n in given if n in dir(vllm.envs)]", names)

The environment has the Python files of the locked aarch64 wheel and none of its binaries, on the sandbox's
CPU torch. It is built once and cached. The first call spends seconds on imports, so mark the test `slow`.
Each call is a fork of the process that did them. tests/plugin/inside.py has helpers for the snippet's side.
"""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

from uv import find_uv_bin

from sparkfleet.builds.runtime_wheel import runtime
from sparkfleet.packages.archives import fetch
from sparkfleet.packages.cache import cache_dir
from sparkfleet.packages.index import Platform, cached_wheel, download
from sparkfleet.site.lock import load_lock
from sparkfleet.site.stack import load_stack
from tests.forks import Forks

PROJECT = Path(__file__).parents[2]
STACKS = PROJECT / "inventories/stacks"
_TORCHVISION_PATCH = STACKS / "sandbox/torchvision-without-ops.diff"
# At the versions that Sparks run. The rest is as in the sandbox.
_AS_ON_SPARKS = ("compressed-tensors", "llvmlite", "numba", "orjson", "transformers")
_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPATH": f"{PROJECT / 'runtime'}:{PROJECT}",
}
_WRAPPER = """
import gc, json, pathlib, runpy, sys
# The imports make millions of objects that stay, so the collector should seldom look, and not at exit.
gc.set_threshold(200_000)
folder = pathlib.Path(sys.argv.pop())
names = runpy.run_path(str(folder / "snippet.py"), {"given": json.loads((folder / "given").read_text())})
(folder / "result").write_text(json.dumps(names["result"], default=str))
gc.freeze()
"""


def run(snippet, given=None):
    """Run `snippet` with the variable `given` set, and return its variable `result`. Both go through JSON."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "snippet.py").write_text(snippet)
        (folder / "given").write_text(json.dumps(given, default=str))
        (folder / "wrapper.py").write_text(_WRAPPER)
        done = _forks().run([folder / "wrapper.py", folder], folder, _variables())
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
        return json.loads((folder / "result").read_text())


def stop():
    """Frees the memory of the imports. A later call does them again."""
    if _forks.cache_info().currsize:
        _forks().stop()


@cache
def _forks():
    return Forks("tests.plugin.inside", python=environment() / "bin/python", env=_variables())


def _variables():
    return os.environ | _VARIABLES | {"VLLM_CACHE_ROOT": str(environment() / "cache")}


def sources():
    """The release's `vllm` folder, for tests that only read it."""
    return _site_packages(environment()) / "vllm"


def environment():
    gb10, sandbox = load_stack(STACKS / "gb10.toml"), load_stack(STACKS / "sandbox.toml")
    locked = load_lock(gb10)
    pins = load_lock(sandbox) | {name: locked[name] for name in _AS_ON_SPARKS}
    del pins[sandbox.distribution("vllm")]
    # The plugin's code comes from the checkout, so only its entry point is installed.
    metadata = {path: content for path, content in runtime().files.items() if ".dist-info/" in path}
    inputs = (pins, locked["vllm"], metadata, sys.version, sys.base_prefix, _TORCHVISION_PATCH.read_text())
    folder = cache_dir("test-official") / hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            _build(folder, list(pins.values()), fetch(gb10, "vllm"), metadata)
    return folder


def _build(folder, pins, vllm_wheel, metadata):
    platform = Platform(os.uname().machine, "{}.{}".format(*sys.version_info), "2.35")
    missing = [pin for pin in pins if not cached_wheel(pin, platform)]
    # CPU torch may have to come from an index of its own.
    for cpu in (True, False):
        if batch := [pin for pin in missing if pin.version.endswith("+cpu") == cpu]:
            download(batch, platform)
    shutil.rmtree(folder, ignore_errors=True)
    uv = [find_uv_bin(), "--quiet", "--offline", "--no-config", "--no-cache"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    wheels = [cached_wheel(pin, platform) for pin in pins]
    subprocess.run([*uv, "pip", "install", "--python", folder, "--no-deps", *wheels], check=True)

    packages = _site_packages(folder)
    with zipfile.ZipFile(vllm_wheel) as wheel:
        wheel.extractall(packages, [name for name in wheel.namelist() if not name.endswith(".so")])
    for path, content in metadata.items():
        (packages / path).parent.mkdir(exist_ok=True)
        (packages / path).write_bytes(content)
    patch = [sys.executable, "-m", "sparkfleet", "patch", "apply", packages, _TORCHVISION_PATCH]
    subprocess.run(patch, check=True)
    (folder / "complete").touch()


def _site_packages(folder):
    return next(folder.glob("lib/*/site-packages"))
