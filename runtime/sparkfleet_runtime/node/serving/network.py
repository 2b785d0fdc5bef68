"""How watchdogs reach each other. They answer questions and take no orders."""

import json
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from typing import Any

from sparkfleet_runtime.node.fabric.addresses import is_own

__all__ = ["accepts", "ask", "is_own", "publish"]

_TIMEOUT = 2
_pool = ThreadPoolExecutor(max_workers=16)


def ask(addresses: Sequence[str], port: int, path: str) -> list[Any]:
    """Asks all at once. None stands for one that gave no answer."""
    return list(_pool.map(lambda address: _ask(address, port, path), addresses))


def accepts(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), _TIMEOUT).close()
    except OSError:
        return False
    return True


def publish(address: str, port: int, routes: Mapping[str, Callable[[], object]]) -> Callable[[], None]:
    """Answers each path with its function's result, until the function that this returns is called."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            self.send_response_only(200 if self.path in routes else 404)
            self.end_headers()
            self.wfile.write(json.dumps(routes.get(self.path, dict)()).encode())

    server = _Server((address, port), Handler)
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    return server.close


def _ask(address: str, port: int, path: str) -> Any:
    try:
        with closing(HTTPConnection(address, port, timeout=_TIMEOUT)) as connection:
            connection.request("GET", path)
            return json.load(connection.getresponse())
    except (OSError, HTTPException, ValueError):
        return None


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def handle_error(self, request: object, client_address: object) -> None:
        """A peer that gave up waiting is no news."""

    def close(self) -> None:
        self.shutdown()
        self.server_close()
