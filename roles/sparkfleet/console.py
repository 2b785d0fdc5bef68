"""What a deploy prints. Everything passes through here, so that no secret does."""

import atexit
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click
import gevent

from sparkfleet.site import secrets
from sparkfleet.site.options import pyinfra_options

_QUIET_SECONDS = 7
_last_line = [time.monotonic()]
_closing: list[str] = []


def say(text: str) -> None:
    quote(secrets.masked(text))


def quote(text: str) -> None:
    """For text with patches in it, whose URLs must stay as they are."""
    _last_line[0] = time.monotonic()
    # With --json, standard output is pyinfra's.
    click.echo(secrets.without_known(text), err=bool(pyinfra_options().get("json_output")))


def trace(text: str) -> None:
    """Only with -v, and among pyinfra's own log."""
    if pyinfra_options().get("verbosity"):
        click.echo(secrets.masked(text), err=True)


def is_verbose() -> bool:
    return any(pyinfra_options().get(option) for option in ("verbosity", "debug", "debug_all"))


def warn(text: str) -> None:
    quote(warning(text))


def warning(text: str) -> str:
    return click.style("warning: ", fg="yellow") + secrets.masked(text)


def agrees() -> bool:
    """Asks whether to carry out the plan. With no input, the answer is no."""
    try:
        return click.confirm("Make these changes?", default=True, err=True)
    except click.Abort:
        return False


def conclude(text: str) -> None:
    """Printed last of all, below pyinfra's own summary."""
    if text not in _closing:  # pyinfra runs a deploy once for each host
        _closing.append(text)


@atexit.register
def print_conclusions() -> None:
    while _closing:
        say(f"\n{_closing.pop(0)}")


@contextmanager
def showing_progress(doing: str) -> Iterator[None]:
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
