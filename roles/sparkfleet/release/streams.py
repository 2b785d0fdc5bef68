"""Standard output and error that a deploy can write to whatever becomes of their reader."""

import io
import sys
from typing import Any, TextIO

from sparkfleet.site import secrets


class _Forgiving(io.FileIO):
    """After `| head`, or with a log on a full disk, the output is lost and the deploy goes on."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


class _Masking(io.TextIOWrapper):
    """pyinfra's logs and Python's tracebacks do not pass through our console."""

    def write(self, text: str, /) -> int:
        # click tells a text stream from a binary one by the TypeError that bytes raise.
        super().write(secrets.without_known(text) if isinstance(text, str) else text)
        return len(text)


def protect() -> None:
    if not isinstance(sys.stderr, _Masking):
        sys.stdout = _reopened(sys.stdout, io.TextIOWrapper)
        sys.stderr = _reopened(sys.stderr, _Masking)


def _reopened(stream: TextIO, kind: type[io.TextIOWrapper]) -> TextIO:
    buffer = io.BufferedWriter(_Forgiving(stream.fileno(), "w", closefd=False))
    return kind(buffer, encoding=stream.encoding, errors="backslashreplace", line_buffering=True)
