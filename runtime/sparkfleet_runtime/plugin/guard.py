"""ASGI middleware in front of vLLM: an API key on every route, and draining before a switch.

vLLM's own key leaves routes such as /invocations open. Ours are read from files for each request, so they
are on no command line, and adding or withdrawing one needs no restart.
"""

import hmac
import json
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]
Receive = Callable[[], Awaitable[Message]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

# The controller keeps touching the flag, so a drain ends by itself when the controller dies.
_DRAIN_FRESH_SECONDS = 10


class Guard:
    def __init__(self, app: App) -> None:
        self._app = app
        self._key_file = Path(os.environ["SPARKFLEET_KEY_FILE"])
        self._key_list = Path(os.environ["SPARKFLEET_KEY_LIST"])
        self._key_required = os.environ["SPARKFLEET_KEY_REQUIRED"] == "1"
        self._drain_file = Path(os.environ["SPARKFLEET_DRAIN_FILE"])
        self._running = 0

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        method = scope.get("method")
        # A browser's preflight carries no key, and runs no model.
        if scope["type"] == "lifespan" or method == "OPTIONS" or scope["path"] == "/health":
            await self._app(scope, receive, send)
        elif not self._admits(scope):
            await _refuse(scope, send, 401, "Send the API key as `Authorization: Bearer KEY`.")
        elif scope["path"] == "/sparkfleet/requests":
            await _reply(send, 200, {"running": self._running})
        elif method == "GET":
            await self._app(scope, receive, send)
        elif self._draining():
            await _refuse(scope, send, 503, "The cluster is switching releases. Try again shortly.")
        else:
            self._running += 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._running -= 1

    def _admits(self, scope: Message) -> bool:
        keys = self._keys()
        if not keys:
            return not self._key_required
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not given:
            return False
        return any(hmac.compare_digest(given, key) for key in keys)

    def _keys(self) -> list[bytes]:
        keys = []
        with suppress(FileNotFoundError):
            keys.append(self._key_file.read_bytes())
        # A damaged list shuts out its own keys, and leaves the watchdog's working.
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            listed = json.loads(self._key_list.read_bytes())["keys"]
            keys += [key.encode() for key in listed.values()]
        return keys

    def _draining(self) -> bool:
        try:
            return time.time() - self._drain_file.stat().st_mtime < _DRAIN_FRESH_SECONDS
        except FileNotFoundError:
            return False


async def _refuse(scope: Message, send: Send, status: int, reason: str) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1008})
    else:
        await _reply(send, status, {"error": {"message": reason, "code": status}})


async def _reply(send: Send, status: int, content: object) -> None:
    body = json.dumps(content).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
