"""As much of the Hugging Face Hub as huggingface_hub needs for a download, for one gated repository.

    python mock_hub.py ADDRESS FOLDER LOG [REPOSITORY REVISION]

Prints its URL. Large files lie on a second port, as the Hub's do on its CDN and on Xet's servers. LOG gets a
line of JSON for each request. A line of JSON on standard input sets attributes of `Hub`, and is echoed.
"""

import hashlib
import json
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPOSITORY, REVISION, TOKEN = "some-org/Tiny.Model", "c0ffee" * 6 + "abcd", "hf_only-for-the-mock"
STRANGER = "hf_of-one-who-has-not-accepted"
PAGE = 5
XET_CHUNK = 64 << 10


class Hub:
    def __init__(self, address, folder, log, repository=REPOSITORY, revision=REVISION):
        self.repository, self.log = repository, Path(log)
        self.commits = {revision: str(folder)}
        self.branches = {"main": revision}
        self.xet = None  # "on", or "barred" for a firewall that refuses its servers
        self.throttled = []  # "HEAD", "list" or "file": the next such request gets 429, with Retry-After
        self.retry_after = 2
        self.closed_until = 0
        self.stall_at = None  # A large file's download stops after so many bytes, and the connection stays.
        self.cut_at = None  # The same, but the connection ends.
        self.servers = [ThreadingHTTPServer((address, 0), Handler) for _ in range(2)]
        self.url, self.cdn = (f"http://{address}:{server.server_port}" for server in self.servers)
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def requests(self):
        """Those since the last call."""
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        self.log.write_text("")
        return [json.loads(line) for line in lines]

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()


def is_large(path):
    return path.suffix == ".safetensors"


def etag(path):
    return _etag(path, path.stat().st_mtime_ns)


@cache
def _etag(path, version):
    data = path.read_bytes()
    if is_large(path):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def describe(folder, path, masked):
    row = {"type": "directory", "path": str(path.relative_to(folder)), "size": 0, "oid": "0" * 40}
    if path.is_dir():
        return row
    row |= {"type": "file", "size": path.stat().st_size}
    if is_large(path):
        return row | {
            "lfs": {"oid": "*" * 64 if masked else etag(path), "size": row["size"], "pointerSize": 134}
        }
    return row | {"oid": etag(path)}


def xorb(data):
    """Xet's container: chunks, each behind its version, stored size, compression (none) and size."""
    chunks = [data[start : start + XET_CHUNK] for start in range(0, len(data), XET_CHUNK)]
    return [(b"\0" + len(chunk).to_bytes(3, "little")) * 2 + chunk for chunk in chunks]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.hub = hub = self.server.hub
        self.is_cdn = self.server is hub.servers[1]
        url = urlsplit(self.path)
        route, self.query = unquote(url.path), parse_qs(url.query)
        api = f"/api/models/{hub.repository}/"
        if self.is_cdn:
            self.answer_for_cdn(route)
        elif route.startswith(f"{api}tree/"):
            self.send_page(route.removeprefix(f"{api}tree/"))
        elif route.startswith(f"{api}xet-read-token/") and self.may_read():
            access = {
                "X-Xet-Cas-Url": hub.cdn,
                "X-Xet-Access-Token": "xet",
                "X-Xet-Token-Expiration": 1 << 32,
            }
            self.answer(200, b"{}", access)
        elif route.startswith(f"/{hub.repository}/resolve/"):
            revision, name = url.path.removeprefix(f"/{hub.repository}/resolve/").split("/", 1)
            self.resolve(unquote(revision), unquote(name))
        elif route.startswith("/api/resolve-cache/") and self.may_read():
            self.send_file(*route.removeprefix("/api/resolve-cache/").split("/", 1))
        else:
            # The Hub does not tell a private repository from none.
            self.refuse(401, "RepoNotFound", "Invalid username or password.")

    do_HEAD = do_GET

    def may_read(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"

    def is_throttled(self, kind):
        """A client that comes back too early has used up its turns."""
        if time.monotonic() < self.hub.closed_until:
            self.refuse(403, "Banned", "You did not wait.")
        elif kind in self.hub.throttled:
            self.hub.throttled.remove(kind)
            self.hub.closed_until = time.monotonic() + self.hub.retry_after
            self.answer(429, headers={"Retry-After": self.hub.retry_after})
        else:
            return False
        return True

    def resolve(self, revision, name):
        commit = self.hub.branches.get(revision, revision)
        if self.command == "HEAD" and self.is_throttled("HEAD"):
            return None
        if not self.may_read():
            if self.headers["Authorization"] == f"Bearer {STRANGER}":
                return self.refuse(403, "GatedRepo", "You are not in the authorized list.")
            return self.refuse(401, "GatedRepo", f"Access to model {self.hub.repository} is restricted.")
        if commit not in self.hub.commits:
            return self.refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        path = Path(self.hub.commits[commit], name)
        headers = {"X-Repo-Commit": commit}
        if not path.is_file():
            return self.answer(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if not is_large(path):
            return self.answer(
                307, headers=headers | {"Location": f"/api/resolve-cache/{commit}/{quote(name)}"}
            )
        headers |= {"X-Linked-Etag": etag(path), "X-Linked-Size": path.stat().st_size}
        if self.hub.xet:
            route = f"{self.hub.url}/api/models/{self.hub.repository}/xet-read-token/{commit}"
            headers |= {"X-Xet-Hash": etag(path), "X-Xet-Refresh-Route": route}
        return self.answer(302, headers=headers | {"Location": f"{self.hub.cdn}/{commit}/{quote(name)}"})

    def send_page(self, commit):
        """Anyone may list a gated repository. Like some mirrors, it names another host for the next page."""
        if self.is_throttled("list"):
            return None
        if commit not in self.hub.commits:
            return self.refuse(404, "RevisionNotFound", f"Invalid rev id: {commit}")
        folder, start = Path(self.hub.commits[commit]), int(self.query.get("cursor", [0])[0])
        paths = sorted(folder.rglob("*"))
        rows = [describe(folder, path, not self.may_read()) for path in paths[start : start + PAGE]]
        link = f'<{self.hub.cdn}/tree?recursive=true&cursor={start + PAGE}>; rel="next"'
        return self.answer(200, json.dumps(rows).encode(), {"Link": link} if paths[start + PAGE :] else {})

    def answer_for_cdn(self, route):
        first, _, rest = route[1:].partition("/")
        if first in self.hub.commits:
            self.send_file(first, rest)
        elif self.hub.xet == "barred":
            self.answer(403)
        elif route.startswith(("/v1/reconstructions/", "/xorbs/")):
            self.send_by_xet(route.rpartition("/")[2], as_plan=first == "v1")
        else:
            self.answer(404)

    def send_by_xet(self, digest, as_plan):
        folders = map(Path, self.hub.commits.values())
        (path, *_) = (p for folder in folders for p in folder.rglob("*.safetensors") if etag(p) == digest)
        chunks, size = xorb(path.read_bytes()), path.stat().st_size
        if not as_plan:
            return self.answer(206, b"".join(chunks), file=f"xet:{path.name}")
        if self.start() >= size:
            return self.answer(416)
        whole = {"start": 0, "end": len(chunks)}
        stored = {"start": 0, "end": sum(map(len, chunks)) - 1}
        plan = {
            "offset_into_first_range": self.start(),
            "terms": [{"hash": digest, "unpacked_length": size, "range": whole}],
            "fetch_info": {
                digest: [{"range": whole, "url": f"{self.hub.cdn}/xorbs/{digest}", "url_range": stored}]
            },
        }
        return self.answer(200, json.dumps(plan).encode())

    def start(self):
        return int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])

    def send_file(self, commit, name):
        if self.command == "GET" and self.is_throttled("file"):
            return
        path, start = Path(self.hub.commits[commit], name), self.start()
        data = path.read_bytes()[start:]
        headers = {"X-Repo-Commit": commit, "ETag": etag(path), "Content-Length": len(data)}
        if start:
            headers["Content-Range"] = f"bytes {start}-{start + len(data) - 1}/{start + len(data)}"
        sent = data[: self.hub.stall_at or self.hub.cut_at] if self.is_cdn else data
        self.answer(206 if start else 200, sent, headers, name)
        if self.hub.stall_at and len(sent) < len(data):
            with suppress(OSError):
                self.rfile.read()

    def refuse(self, status, code, message):
        self.answer(status, headers={"X-Error-Code": code, "X-Error-Message": message})

    def answer(self, status, body=b"", headers=None, file=None):
        headers = {"Content-Length": len(body), **(headers or {})}
        if self.command == "HEAD":
            body, file = b"", None
        entry = {"client": self.client_address[0], "status": status, "file": file, "bytes": len(body)}
        entry |= {"cdn": self.is_cdn, "token": self.may_read()}
        with self.hub.log.open("a") as log:
            log.write(json.dumps(entry) + "\n")
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def main(*arguments):
    hub = Hub(*arguments)
    print(hub.url, flush=True)
    for line in sys.stdin:
        vars(hub).update(json.loads(line))
        print(line, end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
