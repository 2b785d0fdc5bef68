"""What a deploy to the sandbox needs, fetched beforehand because the sandbox has no route out."""

import hashlib
import math
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sparkfleet
from sparkfleet.packages import archives, wheelhouse
from sparkfleet.packages.cache import cache_dir
from sparkfleet.sandbox import access, machine
from sparkfleet.sandbox.image import Image
from sparkfleet.sandbox.instance import DEFAULT_HOSTS, Sandbox
from sparkfleet.site.project import find_lab, template_dir
from sparkfleet.site.stack import Stack, load_stack
from sparkfleet_runtime.errors import SparkfleetError

INVENTORY = "inventories/lab.py"
DEPLOY = "deploys/serve.py"
_TINY_HEADS = 4
_ATTENTION_PERIOD = 4
_MODELS = "sandbox/models"
_STACK = "inventories/stacks/sandbox.toml"


def project() -> Path:
    """The lab that the current folder lies in, else the one that sparkfleet carries."""
    lab = find_lab()
    if lab and (lab / INVENTORY).is_file() and (lab / DEPLOY).is_file():
        return lab
    return template_dir()


def bring_up(sandbox: Sandbox, hosts: int, packages: Sequence[str] = (), folder: Path | None = None) -> None:
    """Hosts that are ready for `serve.py`. Running ones are kept, and their supplies renewed.

    `folder` holds the model to serve. By default it is the one chosen earlier, or else the tiny one.
    """
    machine.require()
    sandbox.check_room(hosts)
    machine.install_tools()
    with ThreadPoolExecutor() as pool:
        inputs = pool.submit(fetch_release_inputs, sandbox.wheelhouse, project())
        Image().build()
        folder = folder or _chosen_model(sandbox) or model(hosts)
        packages = [*inputs.result().packages, *packages]
    sandbox.ensure_up(hosts, packages, folder)


def fetch_release_inputs(folder: Path, project: Path) -> Stack:
    """Caches the sandbox stack's sources, and puts its wheels in `folder`."""
    stack = load_stack(project / _STACK if (project / _STACK).exists() else template_dir() / _STACK)
    if stack.machine != platform.machine():
        raise SparkfleetError(
            f"The sandbox stack is for {stack.machine} and this machine is {platform.machine()}. "
            f"Run the sandbox on {stack.machine}."
        )
    with machine.locked(folder):
        wheelhouse.fill(stack, folder, say=machine.say)
    for name in stack.sources:
        archives.fetch(stack, name)
    return stack


def model(hosts: int = DEFAULT_HOSTS) -> Path:
    """The output of `sparkfleet artifact synth`, cached for as long as the code that writes it stands."""
    package = Path(sparkfleet.__file__).parent
    code = sorted(package.glob("synth/*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in code)).hexdigest()
    # Plans and the status call a model by the name of its folder.
    folder = cache_dir(_MODELS) / f"tiny-glm-{digest[:8]}"
    options = []
    stages = hosts // math.gcd(hosts, _TINY_HEADS)
    if stages > 1:
        # Each stage needs a layer of full attention. Fewer experts keep so deep a model small.
        options = [f"--layers={stages * _ATTENTION_PERIOD}", "--experts=16"]
        folder = folder.with_name(f"{folder.name}-{stages}-stages")
    with machine.locked(folder.parent):
        if not folder.exists():
            machine.say("Writing a tiny random GLM-5.3-Flash")
            for stale in folder.parent.glob("partial-*"):
                shutil.rmtree(stale)
            with tempfile.TemporaryDirectory(prefix="partial-", dir=folder.parent) as scratch:
                draft = Path(scratch, "model")
                machine.output(sys.executable, "-m", "sparkfleet", "artifact", "synth", draft, *options)
                draft.rename(folder)
    return folder


def _chosen_model(sandbox: Sandbox) -> Path | None:
    """A tiny model does not count, since this version may write another."""
    named = access.model_in(sandbox.inventory)
    if named and os.path.isdir(named) and Path(named).parent != cache_dir(_MODELS):
        return Path(named)
    return None
