"""An index, a server of archives and a mirror of Python's builds, on loopback, with a log of requests."""

import json
import os
import platform
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from sparkfleet.packages import index
from sparkfleet.site.lock import format_lock
from sparkfleet_runtime.node.files import sha256
from tests.forks import Forks
from tests.sources.repositories import commit, git
from tests.sources.tiny import pin_of, write_wheel

MACHINE = platform.machine()
RELEASES = "https://releases.astral.sh/github/python-build-standalone/releases/download"
PYTHON = f"20260101/cpython-3.12.1-{MACHINE}-unknown-linux-gnu-install_only.tar.gz"
_UNNEEDED = {"__pycache__", "site-packages", "test", "idlelib", "tkinter", "lib2to3", "ensurepip"}
_FORKS = Forks("sparkfleet.commands.stack")


class Upstream:
    """Serves `folder`. `stack` has three wheels, a commit with a submodule, a tar, and a wheel by URL."""

    def __init__(self, folder):
        self.folder, self.files = folder, folder / "served"
        self.requests, self.refused, self.lists_sizes = [], set(), True
        self.wheels = [self.wheel(name) for name in ("engine", "helper", "extra")]
        uv = index.wheel(index.UV, index.Platform(MACHINE, "3.12", "2.35"))
        (self.files / uv.name).symlink_to(uv)
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=self.files))
        self.server.upstream = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        self.offer_python(None)
        self.sources = self._sources()
        self.stack = self.write_stack("tiny", self.wheels, self.sources)

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def wheel(self, name, version="1.0"):
        return write_wheel(self.files, name, version, {f"{name}/__init__.py": f"VERSION = '{version}'\n"})

    def write_stack(self, name, wheels, tables=""):
        header = f'format = 1\nmachine = "{MACHINE}"\npython = "3.12"\ndevice = "cpu"\n'
        path = self.folder / f"{name}.toml"
        path.write_text(f'{header}[sources.engine]\nversion = "{pin_of(wheels[0]).version}"\n{tables}')
        path.with_suffix(".lock").write_text(format_lock(map(pin_of, wheels)))
        return path

    def offer_python(self, interpreter):
        """In the layout of uv's builds. Without an interpreter, the archive is empty."""
        archive = self.files / PYTHON
        archive.parent.mkdir(exist_ok=True)
        with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
            if interpreter:
                prefix = Path(interpreter).resolve().parents[1]
                parts = [*prefix.glob("bin/python*"), prefix / "lib/python3.12"]
                parts += [*prefix.glob("lib/libpython3.12.so*"), *prefix.glob("lib/libz.so*")]
                for part in parts:
                    tar.add(part, f"python/{part.relative_to(prefix)}", filter=_needed)
        build = {"url": f"{RELEASES}/{PYTHON}", "sha256": sha256(archive)}
        (self.folder / "pythons.json").write_text(json.dumps({f"cpython-3.12.1-linux-{MACHINE}-gnu": build}))

    def environment(self, cache="cache"):
        """That of a controller which knows no other place to download from."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "UV_", "HF_"))}
        return kept | {
            "SPARKFLEET_CACHE": str(self.folder / cache),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{self.url}/simple",
            "PIP_RETRIES": "0",
            "UV_NO_CONFIG": "1",
            "UV_PYTHON_DOWNLOADS_JSON_URL": str(self.folder / "pythons.json"),
            "UV_PYTHON_INSTALL_MIRROR": self.url,
            "GIT_ALLOW_PROTOCOL": "file",
        }

    def sparkfleet(self, *args, status=0, cache="cache", **variables):
        """Returns what the command printed. `requests` are then those that it made."""
        self.requests.clear()
        done = _FORKS.run(["-m", "sparkfleet", *args], env=self.environment(cache) | variables)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stdout + done.stderr

    def downloaded(self):
        paths = [path for method, path in self.requests if method == "GET"]
        return sorted(Path(path).name for path in paths if not path.startswith("/simple/"))

    def _sources(self):
        commit(self.folder / "inner", {"__init__.py": "NAME = 'inner'\n"})
        commit(self.folder / "fork", {"forked/__init__.py": ""})
        (self.folder / "fork/elsewhere").symlink_to("/usr/include")
        add = ["submodule", "add", str(self.folder / "inner"), "forked/inner"]
        git(self.folder / "fork", "-c", "protocol.file.allow=always", *add)
        pin = commit(self.folder / "fork", {})
        (self.folder / "tarred.py").write_text("NAME = 'tarred'\n")
        tarred = self.files / "tarred-1.0.tar.gz"
        with tarfile.open(tarred, "w:gz") as tar:
            tar.add(self.folder / "tarred.py", "tarred-1.0/tarred.py")
        built = self.wheel("built")
        return (
            f'[sources.fork]\ngit = "{(self.folder / "fork").as_uri()}"\ncommit = "{pin}"\nbuild = false\n'
            f'[sources.tarred]\narchive = "{self.url}/{tarred.name}"\nsha256 = "{sha256(tarred)}"\n'
            "build = false\n"
            f'[sources.built]\narchive = "{self.url}/{built.name}"\nsha256 = "{sha256(built)}"\n'
        )


def _needed(member):
    name = Path(member.name).name
    return None if name in _UNNEEDED or name.endswith(".a") else member


class _Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        upstream = self.server.upstream
        upstream.requests.append((self.command, self.path))
        if Path(self.path).name in upstream.refused:
            return self.send_error(404)
        if not self.path.startswith("/simple/"):
            return super().send_head()
        name, files = Path(self.path).name, []
        for wheel in upstream.files.glob(f"{name.replace('-', '_')}-*.whl"):
            size = {"size": wheel.stat().st_size} if upstream.lists_sizes else {}
            hashes = {"sha256": sha256(wheel)}
            files.append({"filename": wheel.name, "url": f"/{wheel.name}", "hashes": hashes, **size})
        page = json.dumps({"meta": {"api-version": "1.0"}, "name": name, "files": files}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)
        return None

    def log_message(self, *args):
        pass
