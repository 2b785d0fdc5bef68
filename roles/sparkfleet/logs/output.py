"""Lines go to standard output, and all else to standard error."""

import json
import os
import select
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

import click
from gevent import monkey

from sparkfleet.logs.lines import Line
from sparkfleet.site import secrets
from sparkfleet.site.options import pyinfra_options
from sparkfleet_runtime.errors import SparkfleetError

_COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "bright_cyan", "bright_yellow", "bright_green")


class ReaderLeft(Exception):
    """As `head` does when it has enough."""


class Output:
    def __init__(self, hosts: Sequence[str]) -> None:
        self.is_json = bool(pyinfra_options().get("json_output"))
        width = max(map(len, hosts))
        self._labels = {host: host.ljust(width) for host in hosts}
        if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
            for number, host in enumerate(hosts):
                self._labels[host] = click.style(self._labels[host], fg=_COLOURS[number % len(_COLOURS)])

    def lines(self, lines: Iterable[Line]) -> None:
        if self.is_json:
            self.objects(map(as_object, lines))
        else:
            self.text(map(self.labelled, lines))

    def labelled(self, line: Line) -> str:
        time = datetime.fromtimestamp(line.time).isoformat(" ", "milliseconds")
        return f"{time} {self._labels[line.host]} {line.unit:8} | {line.text}"

    def text(self, lines: Iterable[str]) -> None:
        _write(secrets.without_known("".join(f"{line}\n" for line in lines)))

    def objects(self, objects: Iterable[object]) -> None:
        masked = (secrets.in_json(one, secrets.without_known) for one in objects)
        _write("".join(f"{json.dumps(one)}\n" for one in masked))


def as_object(line: Line) -> dict[str, object]:
    place = {"cluster": line.cluster, "host": line.host, "unit": line.unit}
    return {"time": for_programs(line.time), **place, "text": line.text}


def for_programs(time: float) -> str:
    return datetime.fromtimestamp(time).astimezone().isoformat(timespec="microseconds")


def for_people(time: float) -> str:
    return datetime.fromtimestamp(time).isoformat(" ", "seconds")


def note(text: str) -> None:
    click.echo(secrets.masked(text), err=True)


def warn(text: str) -> None:
    note(click.style("warning: ", fg="yellow") + text)


def _is_closed(descriptor: int) -> bool:
    """A quiet cluster gives nothing to write, and so no failed write would tell."""
    # gevent's own poll does not report errors.
    poll = monkey.get_original("select", "poll")()
    poll.register(descriptor, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


def _write(text: str) -> None:
    """Past `sys.stdout`, which hides a failed write so that a deploy can go on."""
    sys.stdout.flush()
    descriptor = sys.stdout.fileno()
    if _is_closed(descriptor):
        raise ReaderLeft
    rest = memoryview(text.encode(sys.stdout.encoding, "backslashreplace"))
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except BrokenPipeError:
            raise ReaderLeft from None
        except OSError as error:
            raise SparkfleetError(f"The logs cannot be written to standard output: {error}") from None
