"""The two routes of the Hugging Face Hub that a download uses, for one gated repository.

    python mock_hub.py ADDRESS FOLDER LOG [REPOSITORY REVISION]

Prints its URL. Large files redirect to a second port, as the Hub's do to its CDN. The first download of
each breaks off half way. LOG gets a line of JSON for each request.
"""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

REPOSITORY, REVISION, TOKEN = "some-org/Tiny.Model", "c0ffee" * 6 + "abcd", "hf_only-for-the-mock"
PAGE = 5


def describe(folder, path):
    if path.is_dir():
        return {"type": "directory", "path": str(path.relative_to(folder)), "size": 0, "oid": "0" * 40}
    data = path.read_bytes()
    row = {"type": "file", "path": str(path.relative_to(folder)), "size": len(data)}
    if path.suffix == ".safetensors":
        return row | {"oid": "0" * 40, "lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)}}
    return row | {"oid": hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, route = self.server, unquote(self.path)
        prefix = f"/{server.repository}/resolve/{server.revision}/"
        if server.is_cdn:
            self.send_file(route[1:], breaks=route not in server.seen)
            server.seen.add(route)
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401)
        elif route.startswith(f"/api/models/{server.repository}/tree/{server.revision}?recursive=true"):
            self.send_page(int(route.partition("&cursor=")[2] or 0))
        elif route.startswith(prefix) and route.endswith(".safetensors"):
            self.answer(302, Location=f"{server.cdn}/{quote(route.removeprefix(prefix))}")
        elif route.startswith(prefix):
            self.answer(307, Location=f"/api/resolve-cache/{quote(route.removeprefix(prefix))}")
        elif route.startswith("/api/resolve-cache/"):
            self.send_file(route.removeprefix("/api/resolve-cache/"))
        else:
            self.answer(404)

    def send_page(self, start):
        """Like some mirrors, it names another host for the next page."""
        paths = sorted(self.server.folder.rglob("*"))
        rows = [describe(self.server.folder, path) for path in paths[start : start + PAGE]]
        link = f'<{self.server.cdn}/tree?recursive=true&cursor={start + PAGE}>; rel="next"'
        self.answer(200, json.dumps(rows).encode(), **({"Link": link} if paths[start + PAGE :] else {}))

    def send_file(self, name, breaks=False):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        data = (self.server.folder / name).read_bytes()[start:]
        self.answer(206 if start else 200, data, len(data) // 2 if breaks else None, name)

    def answer(self, status, body=b"", cut_at=None, file=None, **headers):
        entry = {"client": self.client_address[0], "file": file, "bytes": len(body[:cut_at])}
        entry |= {"cdn": self.server.is_cdn, "token": "Authorization" in self.headers}
        with self.server.log.open("a") as log:
            log.write(json.dumps(entry) + "\n")
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:cut_at])

    def log_message(self, *_):
        pass


def main(address, folder, log, repository=REPOSITORY, revision=REVISION):
    hub, cdn = (ThreadingHTTPServer((address, 0), Handler) for _ in range(2))
    for server in (hub, cdn):
        vars(server).update(folder=Path(folder), log=Path(log), seen=set(), is_cdn=server is cdn)
        server.repository, server.revision = repository, revision
        server.cdn = f"http://{address}:{cdn.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://{address}:{hub.server_port}", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
