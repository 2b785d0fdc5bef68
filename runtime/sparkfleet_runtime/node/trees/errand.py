"""Answers one call about a tree, and ends. The call comes on standard input, and nothing stays behind."""

import base64
import fcntl
import os
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import wire
from sparkfleet_runtime.node.trees import access, writing

# A login shell may print lines of its own.
_MARK = "sparkfleet:"
# paramiko takes quadratic time over a long line.
_LINE = 8000


def pack(message: dict[str, Any]) -> list[str]:
    text = base64.b64encode(zlib.compress(wire.encode(message), 1)).decode()
    return [_MARK + text[start : start + _LINE] for start in range(0, len(text), _LINE)]


def unpack(lines: Iterable[str]) -> dict[str, Any]:
    text = "".join(line.partition(_MARK)[2] for line in lines)
    return wire.decode(zlib.decompress(base64.b64decode(text)))


def write(root: Path, transaction: writing.Transaction) -> None:
    with access.locked(root, fcntl.LOCK_EX):
        writing.carry_out(root, transaction)


def main() -> None:
    call = unpack(sys.stdin)
    function = getattr(sys.modules[call["module"]], call["function"])
    try:
        answer = {"result": function(Path(os.path.expanduser(call["root"])), *call["args"])}
    except SparkfleetError as error:
        answer = {"error": str(error)}
    except OSError as error:
        answer = {"errno": error.errno, "strerror": error.strerror, "filename": error.filename}
    print("\n".join(pack(answer)))
