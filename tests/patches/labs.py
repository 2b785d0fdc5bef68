"""A lab whose only index is a folder of small wheels."""

import os
import subprocess

from sparkfleet.patches.stacks import bumps
from sparkfleet.patches.stacks.series import changes_by_source, plan_stack
from sparkfleet.site.lock import load_lock
from sparkfleet.site.stack import load_stack
from tests.forked_pip import fork_pip
from tests.patches.support import make_tree, make_wheel, sparkfleet

API = {"vllm/api.py": "class Layer: ...\n"}
WAIT = '''\
"""Waiting."""

import time

POLL = 1.0
TRIES = 3


def wait():
    for _ in range(TRIES):
        time.sleep(POLL)


def name():
    return "wait"
'''
FAST = WAIT.replace("POLL = 1.0", "POLL = 0.01")
HEAD = """\
# Our stack.
format = 1
machine = "aarch64"
python = "3.12"

[sources.vllm]
version = "1.0"  # tried in June
"""
ENGINE = """
# About the engine.
[engine]
args = ["--max-num-seqs", "8"]
"""


def publish(folder, name, version, files=(), needs=""):
    info = f"{name}-{version}.dist-info"
    metadata = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/RECORD": "",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    make_wheel(folder / f"{name}-{version}-py3-none-any.whl", dict(files) | metadata)


def use_index(wheels, monkeypatch):
    """The plugin is one that the small vLLM can satisfy."""
    top = wheels.parent
    make_tree(top, {"uv.toml": "no-index = true\n", "plugin/layer.py": "from vllm.api import Layer\n"})
    variables = {"SPARKFLEET_CACHE": top / "cache", "UV_CONFIG_FILE": top / "uv.toml"}
    variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": wheels}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(bumps, "_PLUGIN", top / "plugin")
    fork_pip(monkeypatch)


def entry(path, more=""):
    return f'\n[[patches]]\npath = "{path}"\nsource = "vllm"\n{more}'


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


class Lab:
    """Commands run in its folder, on its stack gb10."""

    def __init__(self, folder):
        self.folder = folder
        self.wheels = folder.parent / "wheels"
        self.stacks = folder / "inventories/stacks"
        self.stack = self.stacks / "gb10.toml"
        self.tree = folder / "edits/gb10-vllm"
        self.stacks.mkdir(parents=True)

    def release(self, version, files, needs=""):
        publish(self.wheels, "vllm", version, API | {"vllm/__init__.py": ""} | files, needs)

    def carry(self, patches, entries=None):
        """Makes the stack, with these files as its patches unless `entries` lists them."""
        make_tree(self.stacks, patches)
        self.stack.write_text(HEAD + ("".join(map(entry, patches)) if entries is None else entries) + ENGINE)
        self.run("stack", "lock", "gb10")

    def run(self, *args, status=0):
        result = sparkfleet(*args)
        assert result.exit_code == status, result.output
        return result.output

    def git(self, *args):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "core.editor=true"]
        command = ["git", *identity, *args]
        return subprocess.run(command, cwd=self.tree, check=True, capture_output=True, text=True).stdout

    def subjects(self):
        return self.git("log", "--reverse", "--format=%s").splitlines()

    def listed(self):
        return [patch.path or patch.name for patch in load_stack(self.stack).patches]

    def deployed(self, name="gb10"):
        """The files that the stack changes, if a deploy would take it."""
        stack = load_stack(self.stacks / f"{name}.toml")
        load_lock(stack)
        planned = plan_stack(stack)
        assert all(item.as_expected for item in planned), [item.outcome.reason for item in planned]
        changes = changes_by_source(planned).get("vllm", {})
        return {path: change.after and change.after.content.decode() for path, change in changes.items()}
