"""What a deploy prints. Everything passes through here, so that no secret does."""

import atexit
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click
import gevent

_QUIET_SECONDS = 7
_secrets: set[str] = set()
_last_line = [time.monotonic()]
_closing: list[str] = []


def hide(secret: str) -> None:
    # A shorter one would match all over ordinary text, and so give itself away.
    if len(secret) >= 6:
        _secrets.add(secret)


def masked(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "****")
    return text


def say(text: str) -> None:
    _last_line[0] = time.monotonic()
    # With --json, standard output is pyinfra's.
    click.echo(masked(text), err="--json" in sys.argv)


def warn(text: str) -> None:
    say(click.style("warning: ", fg="yellow") + text)


def conclude(text: str) -> None:
    """Printed last of all, below pyinfra's own summary."""
    if text not in _closing:  # pyinfra runs a deploy once for each host
        _closing.append(text)


@contextmanager
def reassuring(doing: str) -> Iterator[None]:
    """Keeps a long step from looking like a hang."""
    start = _last_line[0] = time.monotonic()

    def tick() -> None:
        while True:
            gevent.sleep(1)
            if time.monotonic() - _last_line[0] >= _QUIET_SECONDS:
                say(f"    {doing}: still working, {time.monotonic() - start:.0f} s")

    ticker = gevent.spawn(tick)
    try:
        yield
    finally:
        ticker.kill(block=False)


@atexit.register
def _close() -> None:
    for text in _closing:
        say(f"\n{text}")
