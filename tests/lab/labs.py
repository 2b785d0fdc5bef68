"""A small lab, in which the real commands run. Its stack needs no download, and its deploys reach no host."""

import json
import subprocess

from sparkfleet.site.project import template_dir
from tests.forks import Forks
from tests.site.project import BIN, SECRET, Project
from tests.sources.tiny import pin_of, write_wheel

HOSTS = "sparks:\n  hosts:\n    spark-[1:{}]:\n"
VARIABLES = "inventories/{}/group_vars/sparks.yml"
SETTINGS = VARIABLES.format("lab")
STACK = """\
format = 1
machine = "x86_64"
python = "3.12"
device = "{device}"

[sources.vllm]
version = "0.21.0"
"""
TUNING = "BLOCK = 64\n"
PRETEND = "from tests.site import pretend_nodes\n\npretend_nodes.install()\n"
# In the order of the commands themselves, since pyinfra's import patches the standard library for gevent.
_CHECK_AND_CONFIG = Forks(
    "sparkfleet.__main__",
    "sparkfleet.commands.check",
    "sparkfleet.commands.config",
    "pyinfra_cli",
    "sparkfleet.commands.lab.checking",
    "sparkfleet.commands.lab.configuration",
)


def diff(before):
    return f"--- a/vllm/tuning.py\n+++ b/vllm/tuning.py\n@@ -1 +1 @@\n-{before}+BLOCK = 32\n"


class Lab(Project):
    def __init__(self, root, fork_server):
        super().__init__(root, fork_server)
        (root / "lab.py").unlink()
        self.wheels = root.parent / "wheels"
        wheel = write_wheel(self.wheels, "vllm", "0.21.0", {"vllm/__init__.py": "", "vllm/tuning.py": TUNING})
        self._lock = f"vllm==0.21.0 --hash=sha256:{pin_of(wheel).hashes[0]}\n"
        self.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.wheels)}
        self.env["PYTHONPATH"] = f"{self.env.get('PYTHONPATH', '')}:{template_dir()}".lstrip(":")
        self.env.pop("XDG_CACHE_HOME", None)
        self.write(
            {"config.py": PRETEND, "deploys/serve.py": (template_dir() / "deploys/serve.py").read_text()}
        )
        self.stack("gb10")
        self.inventory("lab")

    def stack(self, name, tables="", device="cpu", folder="inventories/stacks"):
        text = STACK.format(device=device) + tables
        self.write({f"{folder}/{name}.toml": text, f"{folder}/{name}.lock": self._lock})

    def inventory(self, name, settings="", hosts=4):
        self.write(
            {
                f"inventories/{name}.py": (template_dir() / "inventories/lab.py").read_text(),
                f"inventories/{name}/hosts.yml": HOSTS.format(hosts) if isinstance(hosts, int) else hosts,
                VARIABLES.format(name): settings,
            }
        )

    def sparkfleet(self, *args, status=0, folder=".", **env):
        """In a session of its own, so that a prompt would find no terminal."""
        argv = [BIN / "sparkfleet", *args]
        options = {"cwd": self.root / folder, "env": self.env | env, "input": ""}
        if args[0] in ("check", "config"):
            done = _CHECK_AND_CONFIG.run(argv, **options)
        else:
            done = subprocess.run(argv, start_new_session=True, capture_output=True, text=True, **options)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr and SECRET not in done.stdout + done.stderr
        return done

    def check(self, status=0, **options):
        return json.loads(self.sparkfleet("check", "--json", status=status, **options).stdout)

    def config(self, *args, status=0, **options):
        return json.loads(self.sparkfleet("config", "--json", *args, status=status, **options).stdout)

    def deploy(self, inventory, *args, file="deploys/serve.py", **env):
        """What a dry run that is refused says."""
        done = self.run("pyinfra", f"inventories/{inventory}.py", file, "--dry", *args, **env)
        assert done.returncode, done.stdout + done.stderr
        return done.stdout + done.stderr


def places(findings):
    return sorted((finding["file"], finding["line"]) for finding in findings)


def messages(findings):
    return "\n".join(finding["message"] for finding in findings)
