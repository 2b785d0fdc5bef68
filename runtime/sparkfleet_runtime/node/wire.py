"""Messages between the controller and the agent: one line of JSON each, with bytes in base64."""

import base64
import json
from typing import Any

READY = b"sparkfleet-agent-ready\n"
BEAT_SECONDS = 2


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message, default=_plain, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> dict[str, Any]:
    message: dict[str, Any] = json.loads(line, object_hook=_rich)
    return message


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    raise TypeError(f"{type(value).__name__} cannot be sent")


def _rich(value: dict[str, Any]) -> object:
    return base64.b64decode(value["$bytes"]) if value.keys() == {"$bytes"} else value
