"""What a deploy prints. Everything passes through here, so that no secret does."""

import atexit
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import click
import gevent
from gevent.event import Event

from sparkfleet.site import secrets
from sparkfleet.site.options import pyinfra_options
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.gauge import END, duration

_TICK_SECONDS = 1
_STALE_SECONDS = 3  # after which a gauge that was not renewed has ended
_QUIET_SECONDS = 7
_SHORTEST_PAUSE = 4  # between the gauges in a log
_LONGEST_PAUSE = 60
_MOST_GAUGES = 5
_ERASE_BELOW = "\x1b[J"
_closing: list[str] = []


def say(text: str) -> None:
    """Text that ends in a carriage return is a gauge, and lasts until the next that starts alike."""
    if text.endswith(END):
        _board.put(secrets.masked(text.removesuffix(END)))
        return
    if text.startswith("    ["):
        # That host has gone on to something else.
        _board.drop(text.partition("] ")[0] + "] ")
    quote(secrets.masked(text))


def quote(text: str) -> None:
    """For text with patches in it, whose URLs must stay as they are."""
    _board.erase()
    _board.last_line = time.monotonic()
    click.echo(secrets.without_known(text), err=_is_json())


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
    _board.erase()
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
        # Not with `say`, which takes an error that ends in a carriage return for a gauge.
        quote(secrets.masked(f"\n{_closing.pop(0)}"))


@contextmanager
def showing_progress(doing: str) -> Iterator[None]:
    """Shows the gauges while the block runs. If there is none, it keeps the step from looking like a hang."""
    start = _board.last_line = time.monotonic()

    def tick() -> None:
        while True:
            gevent.sleep(_TICK_SECONDS)
            _board.show(doing, time.monotonic() - start)

    ticker = gevent.spawn(tick)
    _board.steps += 1
    try:
        yield
    finally:
        ticker.kill(block=False)
        _board.steps -= 1
        _board.erase()
        _board.gauges.clear()


@contextmanager
def gauge(doing: str, look: Callable[[], str | None]) -> Iterator[None]:
    """Shows how far the block is, by asking `look` each second.

    with console.gauge("Downloading the wheel", lambda: tally.at(file.stat().st_size)):
        ...
    """

    def poll() -> None:
        # The block itself will meet the same error, and report it.
        with suppress(SparkfleetError, OSError):
            while not ended.wait(_TICK_SECONDS):
                text = look()
                if text and not ended.is_set():
                    say(f"    {doing}: {text}{END}")

    # It is not killed, since that could cut a message to a node in half.
    ended = Event()
    if _board.steps:
        gevent.spawn(poll)
    try:
        yield
    finally:
        ended.set()
        _board.drop(f"    {doing}")


def _is_json() -> bool:
    """Standard output is then pyinfra's."""
    return bool(pyinfra_options().get("json_output"))


class _Board:
    """The gauges. A terminal has them redrawn below the last line, and a log gets them now and then."""

    def __init__(self) -> None:
        self.gauges: dict[str, tuple[str, float]] = {}  # each one's line and its time, by what is being done
        self.last_line = time.monotonic()
        self.steps = 0  # that are under way. Outside of one, nothing is shown.
        self._last_logged = 0.0
        self._is_drawn = False

    def put(self, line: str) -> None:
        self.gauges[line.partition(": ")[0]] = (line, time.monotonic())

    def drop(self, prefix: str) -> None:
        self.gauges = {doing: entry for doing, entry in self.gauges.items() if not doing.startswith(prefix)}

    def show(self, doing: str, elapsed: float) -> None:
        now = time.monotonic()
        lines = [line for line, at in self.gauges.values() if now - at < _STALE_SECONDS]
        if len(lines) > _MOST_GAUGES:
            lines[_MOST_GAUGES - 1 :] = [f"    and {len(lines) - _MOST_GAUGES + 1} more"]
        waiting = f"    {doing}: still working, {duration(elapsed)}"
        silence = now - self.last_line
        # An hour's build should not fill a log.
        pause = min(elapsed / 4, _LONGEST_PAUSE)
        if self._is_terminal():
            self._draw(lines or ([waiting] if silence >= _STALE_SECONDS else []))
        elif lines and now - self._last_logged >= max(pause, _SHORTEST_PAUSE):
            self._last_logged = now
            quote("\n".join(lines))
        elif not lines and silence >= max(pause, _QUIET_SECONDS):
            quote(waiting)

    def erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            click.echo(_ERASE_BELOW, nl=False, err=_is_json())

    def _draw(self, lines: list[str]) -> None:
        """The cursor goes back up, so that what others print covers the gauges and is never erased."""
        self.erase()
        if lines:
            width = max(shutil.get_terminal_size().columns - 1, 20)
            rows = [row for line in lines for row in textwrap.wrap(line, width, subsequent_indent=" " * 6)]
            text = "".join(f"{row}\n" for row in rows)
            click.echo(f"{text}\x1b[{len(rows)}A", nl=False, err=_is_json())
            self._is_drawn = True

    def _is_terminal(self) -> bool:
        stream = sys.stderr if _is_json() else sys.stdout
        # With -v, pyinfra's log and its spinner would write among the gauges.
        return stream.isatty() and os.environ.get("TERM") != "dumb" and not is_verbose()


_board = _Board()
