"""An operator's folder, in which the real pyinfra and ansible-core run."""

import json
import os
import subprocess
import sys
from pathlib import Path

from sparkfleet.scaffold.template import HOSTS, template_files
from sparkfleet.site.project import template_dir

BIN = Path(sys.executable).parent
SECRET = "hunter2-0451"
VAULT = {"ANSIBLE_VAULT_PASSWORD_FILE": "password"}

# Many tests encrypt the same text, and ansible-vault is slow to start.
_encrypted = {}


def contents(root):
    """The files that `sparkfleet init` copies, as they are in a folder."""
    files = [path for name in ("inventories", "deploys", ".github") for path in (root / name).rglob("*")]
    files = [path for path in (*files, root / ".gitignore") if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def new_lab_contents():
    return template_files() | {HOSTS: (template_dir() / HOSTS).read_bytes()}


class Project:
    def __init__(self, root, fork_server=None, programs=BIN):
        self.root = root
        self._programs = programs
        self._fork_server = fork_server
        outside = ("ANSIBLE_", "SPARKFLEET_", "HF_", "SSH_", "PYINFRA_")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(outside)} | {"HOME": str(root)}
        self.write({"lab.py": (template_dir() / "inventories/lab.py").read_text(), ".ssh/config": ""})

    def write(self, files):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def run(self, tool, *args, input="", **env):
        # Python reads the locale as it starts.
        if tool == "pyinfra" and self._fork_server and "LC_ALL" not in env:
            return self._fork_server.run([self._programs / tool, *args], self.root, self.env | env, input)
        options = {"cwd": self.root, "env": self.env | env, "capture_output": True, "text": True}
        return subprocess.run([self._programs / tool, *args], input=input, **options)

    def hosts(self, *args, file="lab.py", **env):
        done = self.run("pyinfra", file, "debug-inventory", "--json", *args, **env)
        assert done.returncode == 0, done.stderr
        assert SECRET not in done.stdout + done.stderr
        return {host["name"]: host for host in json.loads(done.stdout)}

    def refusal(self, *args, file="lab.py", **env):
        done = self.run("pyinfra", file, "debug-inventory", *args, **env)
        assert done.returncode == 2, done.stderr
        assert "Traceback" not in done.stderr and SECRET not in done.stdout + done.stderr
        return done.stderr

    def encrypted(self, text):
        """As a whole file in the vault holds it. VAULT opens it."""
        self.write({"password": "sesame\n"})
        if (self._programs, text) not in _encrypted:
            done = self.run("ansible-vault", "encrypt", input=text, **VAULT)
            assert done.returncode == 0, done.stderr
            _encrypted[self._programs, text] = done.stdout
        return _encrypted[self._programs, text]

    def inline(self, text):
        """As a value in YAML."""
        return f"!vault {json.dumps(self.encrypted(text))}"
