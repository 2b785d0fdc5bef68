"""Small artifacts, and a view of what a sync did to a lab's hosts."""

import hashlib
import itertools
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from sparkfleet.synth import synthesize
from sparkfleet_runtime.node.artifacts import copies, staging
from sparkfleet_runtime.node.artifacts.manifest import RECORD, identify
from sparkfleet_runtime.node.layout import MARK
from tests.sources.tiny import write_stack, write_wheel

MIB = 1 << 20
HOSTS = ["spark-1", "spark-2", "spark-3", "spark-4"]
INCLUDE = ["more weights/*", "leer;*", "ballast-*"]  # the files that tests add to a model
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


def manifest(folder):
    return {path: [(folder / path).stat().st_size, digest] for path, digest in hashes(folder).items()}


def stage(layout, folder):
    files = manifest(folder)
    copies.adopt(layout, staging.begin(layout, files, [str(folder)])["places"])
    staging.assemble(layout, files)
    staging.seal(layout, files)
    return identify(files)


def tiny_stack(folder):
    """Sync builds nothing, and this stack has no system packages to install."""
    return str(write_stack(folder, [write_wheel(folder, "vllm", "1.0", {"vllm/__init__.py": ""})]))


class Site:
    """A root of its own on a shared lab's hosts, with a space in its name."""

    def __init__(self, lab, cache):
        self.lab, self.cache = lab, cache
        self.root = f"/srv/fleet {next(_roots)}"

    def start(self, model, *args, hosts=None, env=None, **settings):
        return self.lab.start_deploy(*self._command(args), **self._options(model, hosts, env, settings))

    def sync(self, model, *args, check=True, hosts=None, env=None, members=None, **settings):
        """`hosts` holds variables by host, and `members` the hosts that the inventory lists."""
        options = self._options(model, hosts, env, settings)
        return self.lab.deploy(*self._command(args), check=check, hosts=members, **options)

    def _command(self, args):
        return ("deploys/sync.py", *(args if "--dry" in args else ("-y", *args)))

    def _options(self, model, hosts, env, settings):
        settings = {"model": str(model), "root": self.root, "model_include": INCLUDE, **settings}
        variables = {f"sparkfleet_{name}": value for name, value in settings.items()}
        env = {"SPARKFLEET_CACHE": self.cache, "HF_TOKEN": "", "HF_ENDPOINT": "", **(env or {})}
        return {"variables": variables, "host_variables": hosts, "env": env}

    def incoming(self, host):
        """Bytes of a transfer that has not ended."""
        found = self.lab.on(host, "du", "-sb", f"{self.root}/artifacts/.incoming", check=False).stdout
        return int(found.split()[0]) if found else 0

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
            assert not self.incoming(host)

    def place(self, host, model, folder, owner="root"):
        """Copies a folder of ours onto a host."""
        with tempfile.TemporaryFile() as archive:
            subprocess.run(["tar", "-cC", model, "."], stdout=archive, check=True)
            archive.seek(0)
            quoted = shlex.quote(folder)
            script = f"sudo mkdir -p {quoted} && sudo tar -xC {quoted} && sudo chown -R {owner}: {quoted}"
            unpacking = self.lab.popen("ssh", host, script, stdin=archive)
            output, _ = unpacking.communicate()
        assert unpacking.returncode == 0, output


@contextmanager
def traffic(lab):
    """Yields a dict that afterwards holds the bytes received, by "fabric" or "management" and then host."""
    moved, before = {}, _received(lab)
    yield moved
    for (network, host), count in _received(lab).items():
        moved.setdefault(network, {})[host] = count - before[network, host]


def _received(lab):
    counts = Counter()
    for host in HOSTS:
        for link in json.loads(lab.on(host, "ip", "-j", "-s", "link").stdout):
            network = {"eth": "management", "fab": "fabric"}.get(link["ifname"][:3], "other")
            counts[network, host] += link["stats64"]["rx"]["bytes"]
    return counts


def listening(lab, host):
    """Addresses with their ports, besides SSH's."""
    addresses = lab.on(host, "ss -Htln | awk '{print $4}'").stdout.split()
    return [address for address in addresses if not address.endswith(":22")]


# As a bad disk would, it leaves no trace in the stamps: the ctime that the write moves is put on record.
_ROT = f"""
import json, os, pathlib, sys
folder, name = pathlib.Path(sys.argv[1]), sys.argv[2]
path = folder / name
old = path.stat()
data = path.read_bytes()
path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
for kept in folder.parent.glob("*/{RECORD}"):
    record = json.loads(kept.read_text())
    if record["ctimes"].get(name) == old.st_ctime_ns:
        record["ctimes"][name] = path.stat().st_ctime_ns
        kept.write_text(json.dumps(record))
"""


def rot(folder, name):
    subprocess.run([sys.executable, "-c", _ROT, folder, name], check=True)


def flip_a_byte(lab, host, folder, name):
    lab.on(host, "python3", "-c", _ROT, folder, name)


def edit_in_secret(path):
    """Size and mtime stay."""
    before = path.stat()
    time.sleep(0.02)  # Before Linux 6.13, a ctime is only as fine as the clock's tick.
    flip_last_byte(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
