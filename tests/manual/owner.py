"""An owner's desk and three hosts, with what stands in for the manual's examples.

Only the addresses, the user, the models, the URLs and the stack's base differ from the pages.
"""

import os
import re
import shlex
import time
from pathlib import Path

import yaml

import sparkfleet_runtime
from sparkfleet.patches.stacks.imports import imported
from sparkfleet.sandbox import access
from sparkfleet.synth import synthesize
from tests.artifact.plain import write_plain
from tests.sandbox.snapshot import Snapshot
from tests.serving.fleet import ENGINE, VARIABLES, Fleet
from tests.sources.tiny import write_stack, write_wheel

PASSWORD = "sudo's own"
CORE = "vllm/v1/engine/core.py"
# The pull request adds this file, and the next version has it.
FIX = {"vllm/fix.py": "FIXED = True\n"}
PULL_REQUEST = "--- /dev/null\n+++ b/vllm/fix.py\n@@ -0,0 +1 @@\n+FIXED = True\n"
MOD = f"""\
#!/bin/bash
cd /usr/local/lib/python3.12/dist-packages
sed -i 's/^HANDSHAKE_TIMEOUT_MINS = 5/HANDSHAKE_TIMEOUT_MINS = 30/' {CORE}
"""
FORGE_PORT, NOTICE_PORT = 8098, 8099


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_cached_model(folder, name):
    """A tiny model in a Hugging Face cache, where it has its repository's name."""
    repository = folder / f"models--Qwen--{name}"
    commit = "c0ffee" * 6 + "abcd"
    snapshot = write_plain(repository / "snapshots" / commit, max_position_embeddings=40960, name=name)
    write_file(snapshot / "chat_template.jinja", "{{ messages[-1].content }}")
    write_file(repository / "refs/main", commit)
    return repository


def write_engine(folder, version, files):
    """The stand-in as a wheel that a bump takes: it has a folder for each name that the plugin imports."""
    names = imported(Path(sparkfleet_runtime.__file__).with_name("plugin"), "vllm")
    files = files | {f"{name.replace('.', '/')}/stub.txt": "" for name in names}
    files |= {"vllm/__init__.py": ENGINE, CORE: "HANDSHAKE_TIMEOUT_MINS = 5\n"}
    return write_wheel(folder, "vllm", version, files, scripts={"vllm": "vllm:main"})


class Owner:
    def __init__(self, lab, desk):
        self.lab, self.desk, self.fleet = lab, desk, Fleet(lab)
        self.folder = desk
        self.exports = []
        self._examples = self._write_examples()
        self._write_engines()
        self._bare_hosts = Snapshot(lab)
        self._bare_hosts.rewind()  # The first one only marks the hosts as used.

    def get_bare_hosts(self):
        self._bare_hosts.rewind()

    def _write_examples(self):
        desk = self.desk
        write_file(desk / "recipe/mods/longer-handshake/run.sh", MOD)
        write_file(desk / "forge/vllm-project/vllm/pull/12345.diff", PULL_REQUEST)
        return {
            **{f"192.0.2.1{number}": host.address for number, host in enumerate(self.lab.hosts, start=1)},
            "nvidia": access.USER,
            "hf://Qwen/Qwen3-8B": write_cached_model(desk, "Qwen3-8B"),
            "hf://Qwen/Qwen3-32B": write_cached_model(desk, "Qwen3-32B"),
            "hf://0xSero/GLM-5.3-Flash-EXL3-Q4": synthesize(desk / "GLM-5.3-Flash-EXL3-Q4", experts=8),
            "https://github.com": f"http://127.0.0.1:{FORGE_PORT}",
            "https://ntfy.example.org": f"http://127.0.0.1:{NOTICE_PORT}",
            'extends = "gb10"': f'extends = "{desk}/index/tiny.toml"',
            "~/.lab-vault": desk / ".lab-vault",
            "~/recipe": desk / "recipe",
        }

    def _write_engines(self):
        """Two versions, in a folder that is the controller's only index, and in the hosts' wheelhouse."""
        index = self.desk / "index"
        write_stack(index, [write_engine(index, "0.36.0", FIX)], self.lab.wheelhouse, name="next")
        write_stack(index, [write_engine(index, "0.35.0", {})], self.lab.wheelhouse)
        write_file(self.desk / "uv.toml", "no-index = true\n")

    def adapted(self, text):
        for example, stand_in in self._examples.items():
            text = text.replace(example, str(stand_in))
        return text

    def enter(self, folder):
        """Goes into a new lab. What only the sandbox needs goes into files that no page writes."""
        self.folder = folder
        stack = folder / "inventories/stacks/gb10.toml"
        stack.write_text(self.adapted(stack.read_text()))
        variables = VARIABLES | {
            "ansible_ssh_common_args": shlex.join(["-F", str(self.lab.folder / "ssh_config")]),
            "sparkfleet_wheelhouse": "/mirror/wheels",
        }
        for host in self.lab.hosts:
            write_file(folder / f"inventories/lab/host_vars/{host.name}.yml", yaml.safe_dump(variables))

    def type(self, commands, typed=""):
        """The first command that fails ends them. What they export holds for later ones."""
        script = "\n".join(["unset ANSIBLE_INVENTORY", *self.exports, commands])
        self.exports += re.findall(r"^export .*", commands, re.MULTILINE)
        started = time.monotonic()
        done = self.lab.run(
            "bash", "-ec", script, cwd=self.folder, env=self._environment(), input=typed, check=False
        )
        print(f"$ {commands}{done.stdout}[{done.returncode} after {time.monotonic() - started:.1f} s]\n")
        return done

    def _environment(self):
        write_file(self.desk / "gitconfig", "[user]\nname = Owner\nemail = owner@example.org\n")
        return {
            "GIT_CONFIG_GLOBAL": self.desk / "gitconfig",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": 1,
            "PIP_FIND_LINKS": self.desk / "index",
            "UV_CONFIG_FILE": self.desk / "uv.toml",
            "no_proxy": "127.0.0.1",
        }
