"""A node as the controller sees it: call a function of `sparkfleet_runtime.node` there, or move a file."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import gevent

from sparkfleet import console
from sparkfleet.remote.channel import Channel, Unreachable
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files, lock
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.system import facts

Result = TypeVar("Result")
# Opens a channel that reports progress to the given function; on a new connection if the flag is set.
Connect = Callable[[Callable[[str], None], bool], Channel]


class Node:
    facts: facts.Facts
    _channel: Channel

    def __init__(self, name: str, rank: int, settings: Settings, connect: Connect) -> None:
        self.name, self.rank, self.settings = name, rank, settings
        self.layout = Layout(Path(settings.root))
        self._connect = connect
        self._holder: str | None = None

    def __repr__(self) -> str:
        return self.name

    def open(self, anew: bool = False) -> None:
        try:
            self._channel = self._connect(self.say, anew)
        except Unreachable as error:
            raise Unreachable(f"{self.name}: {error}") from None
        self.facts = self.call(facts.gather, self._channel.ssh_connection)

    def lock(self, holder: str) -> None:
        self.call(lock.acquire, holder)
        self._holder = holder

    def call(self, function: Callable[..., Result], *args: object) -> Result:
        """Runs `function(layout, *args)` on the node, as root. Tuples come back as lists."""
        where = {"module": function.__module__, "function": function.__name__, "root": self.layout.root}
        try:
            result: Result = self._channel.call(args=args, **where)
        except SparkfleetError as error:
            raise type(error)(f"{self.name}: {error}") from None
        return result

    def put(self, local: Path, remote: Path) -> None:
        with local.open("rb") as file:
            for offset in range(0, local.stat().st_size or 1, files.CHUNK):
                self.call(files.put_chunk, remote, offset, file.read(files.CHUNK))

    def get(self, remote: Path, local: Path) -> None:
        with local.open("wb") as file:
            while chunk := self.call(files.get_chunk, remote, file.tell()):
                file.write(chunk)

    def reconnect(self, timeout: float) -> None:
        """Waits until the node answers from a new boot."""
        boot, deadline = self.facts["boot_id"], time.monotonic() + timeout
        while self.facts["boot_id"] == boot:
            if time.monotonic() > deadline:
                raise Unreachable(f"{self.name}: not back {timeout:.0f} s after a reboot. Check its console.")
            gevent.sleep(2)
            try:
                self.open(anew=True)
            except Unreachable:
                continue
        if self._holder:
            self.lock(self._holder)

    def say(self, text: str) -> None:
        console.say(f"    [{self.name}] {text}")
