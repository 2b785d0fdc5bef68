"""Small artifacts, and a view of what a sync did to a lab's hosts."""

import hashlib
import itertools
import json
import random
import shutil
from pathlib import Path

from sparkfleet.artifacts.synth import synthesize
from sparkfleet_runtime.node.layout import MARK
from tests.sources.tiny import write_stack, write_wheel

MIB = 1 << 20
HOSTS = ["spark-1", "spark-2", "spark-3", "spark-4"]
_roots = itertools.count(1)


def write_model(folder, ballast=0, size=MIB, layout="hybrid"):
    """A sound artifact of a few MiB, with `ballast` more files of `size` random bytes."""
    root = synthesize(folder, layout, experts=8, layers=4)
    for number in range(ballast):
        path = root / "more weights" / f"part {number}.safetensors"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(random.Random(number).randbytes(size))
    return root


def hashes(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    found = {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    return {path: digest for path, digest in found.items() if not path.startswith(".")}


def size_of(folder):
    return sum((folder / path).stat().st_size for path in hashes(folder))


def tiny_stack(folder):
    """Sync builds nothing, and this stack has no system packages to install."""
    return str(write_stack(folder, [write_wheel(folder, "vllm", "1.0", {"vllm/__init__.py": ""})]))


class Site:
    """A root of its own on a shared lab's hosts, with a space in its name."""

    def __init__(self, lab, cache):
        self.lab, self.cache = lab, cache
        self.root = f"/srv/fleet {next(_roots)}"

    def start(self, model, *args, hosts=None, **settings):
        return self.lab.start_deploy(*self._call(args), **self._options(model, hosts, settings))

    def sync(self, model, *args, check=True, hosts=None, **settings):
        return self.lab.deploy(*self._call(args), check=check, **self._options(model, hosts, settings))

    def _call(self, args):
        return ("deploys/sync.py", *(args if "--dry" in args else ("-y", *args)))

    def _options(self, model, hosts, settings):
        settings = {"model": str(model), "root": self.root, **settings}
        variables = {f"sparkfleet_{name}": value for name, value in settings.items()}
        env = {"SPARKFLEET_CACHE": self.cache, "HF_TOKEN": "", "HF_ENDPOINT": ""}
        return {"variables": variables, "host_variables": hosts, "env": env}

    def complete(self, host):
        """The folders that carry the completion mark, oldest first."""
        found = self.lab.on(host, f"ls -tr '{self.root}'/artifacts/*/{MARK}", check=False).stdout
        return [line.removesuffix(f"/{MARK}") for line in found.splitlines()]

    def hashes(self, host, folder):
        """As the service user reads them."""
        script = 'cd "$1" && find . -type f ! -name ".*" -exec sha256sum {} +'
        lines = self.lab.on(
            host, "runuser", "-u", "sparkfleet", "--", "sh", "-c", script, "sh", folder
        ).stdout
        return {line[68:]: line[:64] for line in lines.splitlines()}

    def assert_holds(self, model, hosts=HOSTS):
        for host in hosts:
            assert self.hashes(host, self.complete(host)[-1]) == hashes(model), host
            assert self.lab.on(host, "test", "-e", f"{self.root}/artifacts/.incoming", check=False).returncode

    def place(self, host, model, folder):
        """Copies a folder of ours onto a host."""
        target = Path(f"/proc/{self.lab.host(host).init_process()}/root{folder}")
        shutil.copytree(model, target)


def received(lab, interface="fabric"):
    """Bytes that each host has received so far on the interfaces whose names start so."""
    counts = {}
    for host in HOSTS:
        links = json.loads(lab.on(host, "ip", "-j", "-s", "link").stdout)
        counts[host] = sum(
            link["stats64"]["rx"]["bytes"] for link in links if link["ifname"].startswith(interface)
        )
    return counts


def listening(lab):
    return {host: sorted(lab.on(host, "ss -Htln | awk '{print $4}'").stdout.split()) for host in HOSTS}
