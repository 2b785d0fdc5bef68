"""The unit `sparkfleet-metrics`. It is no part of the watchdog, which a client can therefore not hold up."""

import hmac
import json
import socket
import socketserver
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files, state
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.monitoring import metrics
from sparkfleet_runtime.node.monitoring.config import ENGINE_PATH, OWN_PATH, Config, config_file, key_file
from sparkfleet_runtime.node.serving import api, report, tls
from sparkfleet_runtime.node.serving.parts import real_machine

MOST_CLIENTS = 32
CLIENT_SECONDS = 10
_ENGINE_SECONDS = 8  # Prometheus waits for 10.
_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def answer(machine: Machine, config: Config, path: str, authorization: str) -> tuple[HTTPStatus, bytes]:
    """Nothing of a request reaches the engine."""
    if not _has_key(machine.layout, authorization):
        return HTTPStatus.UNAUTHORIZED, b"Send sparkfleet_metrics_key as `Authorization: Bearer KEY`.\n"
    try:
        if path == OWN_PATH:
            return HTTPStatus.OK, metrics.page(machine, config["links"]).encode()
        if path == ENGINE_PATH:
            return HTTPStatus.OK, _engine_page(machine)
    except (SparkfleetError, OSError) as error:
        return HTTPStatus.SERVICE_UNAVAILABLE, f"{error}\n".encode()
    return HTTPStatus.NOT_FOUND, f"There are only {OWN_PATH} and {ENGINE_PATH}.\n".encode()


def _has_key(layout: Layout, authorization: str) -> bool:
    key = files.read(key_file(layout))
    scheme, _, given = authorization.partition(" ")
    if not key or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given.strip().encode(), key.encode())


def _engine_page(machine: Machine) -> bytes:
    """Empty where no API should be, so that all hosts can be scraped, whichever is rank 0."""
    own = report.load(machine.disk)
    launch = state.find(state.read(machine.layout, machine.disk), own["token"])
    if own["rank"] != 0 or not launch:
        return b""
    with api.server(machine.layout, launch).request("/metrics", _ENGINE_SECONDS) as response:
        return response.read()


class Server(socketserver.ThreadingTCPServer):
    """A new client pushes out the oldest, so clients that hang can neither pile up nor shut others out."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MOST_CLIENTS

    def __init__(self, machine: Machine, config: Config) -> None:
        self.machine = machine
        self.config = config
        self.address_family = socket.AF_INET6 if ":" in config["host"] else socket.AF_INET
        self._clients: list[socket.socket] = []
        super().__init__((config["host"], config["port"]), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._clients = [client for client in self._clients if client.fileno() >= 0]
        if len(self._clients) >= MOST_CLIENTS:
            with suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        self._clients.append(request)
        return True

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Runs in the client's own thread."""
        request.settimeout(CLIENT_SECONDS)
        try:
            # Made for each client, so that a new certificate needs no restart.
            context = tls.server_context(self.machine.layout) if self.config["tls"] else None
        except OSError as error:
            self.machine.log(f"the certificate cannot be loaded ({error}). Run deploys/serve.py.")
            return
        with suppress(OSError):  # A client that hangs up, or speaks another protocol, is no news.
            if not context:
                _Handler(request, client_address, self)
                return
            # Wrapping takes a socket over, and the one on the list must stay usable.
            with context.wrap_socket(request.dup(), server_side=True) as secured:
                _Handler(secured, client_address, self)


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        authorization = self.headers.get("Authorization", "")
        status, body = answer(self.server.machine, self.server.config, path, authorization)
        self.send_response_only(status)
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.send_header("Content-Type", _TEXT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A request may hold a key."""


def main(layout: Layout, arguments: list[str]) -> None:
    machine = real_machine(layout)
    code = machine.disk.version(layout.agent)
    config: Config = json.loads(config_file(layout).read_bytes())
    try:
        server = Server(machine, config)
    except OSError as error:
        raise SparkfleetError(f"cannot listen on {config['host']}, port {config['port']}: {error}") from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    # When a deploy replaces the agent, systemd starts the new one.
    while machine.disk.version(layout.agent) == code:
        machine.clock.sleep(1)
