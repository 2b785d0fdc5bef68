"""A node as the controller sees it: call a function of `sparkfleet_runtime.node` there, or move a file."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import gevent

from sparkfleet import console
from sparkfleet.remote.channel import Channel, Unreachable
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files, lock
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.system import facts

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
First = TypeVar("First", Layout, Machine)
# A function that the agent can run. The agent supplies its first argument.
Remote = Callable[Concatenate[First, Arguments], Result]
# Opens a channel that reports progress to the given function; on a new connection if the flag is set.
Connect = Callable[[Callable[[str], None], bool], Channel]


@dataclass
class Session:
    """The agent on one host. A run keeps it, since a second agent would wait for the lock of the first."""

    connect: Connect
    channel: Channel | None = None
    lock_holder: str | None = None


class Node:
    """A host as one plan sees it. Another plan of the same run may give it other settings."""

    facts: facts.Facts

    def __init__(self, name: str, rank: int, settings: Settings, session: Session) -> None:
        self.name = name
        self.rank = rank
        self.settings = settings
        self._session = session

    def __repr__(self) -> str:
        return self.name

    @property
    def layout(self) -> Layout:
        return Layout(Path(self.settings.root))

    def open(self) -> None:
        """Gathers the facts, and starts the agent if none runs."""
        if self._session.channel is None:
            self._start_agent(anew=False)
            return
        try:
            self._gather_facts()
        except Unreachable:
            # One of the user's operations may have rebooted the host since the last plan.
            self._start_agent(anew=True)
            self._lock_again()

    def lock(self, holder: str) -> None:
        if self._session.lock_holder is None:
            self.call(lock.acquire, holder)
            self._session.lock_holder = holder

    def call(
        self, function: Remote[First, Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Runs `function(layout, ...)`, or `function(machine, ...)`, on the node as root.

        Values travel as JSON, so the function's signature may name only what JSON gives back unchanged.

            taken = node.call(ports.taken, [8000, 29500])
        """
        started = time.monotonic()
        outcome = "failed after"
        try:
            result: Result = self._channel.call(
                module=function.__module__,
                function=function.__name__,
                root=str(self.layout.root),
                args=args,
                kwargs=kwargs,
            )
            outcome = "took"
        except SparkfleetError as error:
            raise type(error)(f"{self.name}: {error}") from None
        finally:
            # The arguments are left out, because they carry keys and whole files.
            module = function.__module__.removeprefix("sparkfleet_runtime.node.")
            milliseconds = 1000 * (time.monotonic() - started)
            console.trace(f"    [{self.name}] {module}.{function.__name__} {outcome} {milliseconds:.0f} ms")
        return result

    def action(
        self, function: Remote[First, Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Callable[[], Result]:
        """The same call, made later. mypy checks its arguments, which it cannot through `partial`.

        A change takes it as its action:

            yield Change([node], "install rsync", node.action(apt.install, ["rsync"]))
        """
        return lambda: self.call(function, *args, **kwargs)

    def put(self, local: Path, remote: Path) -> None:
        with local.open("rb") as file:
            for offset in range(0, local.stat().st_size or 1, files.CHUNK):
                self.call(files.put_chunk, str(remote), offset, file.read(files.CHUNK))

    def get(self, remote: Path, local: Path) -> None:
        with local.open("wb") as file:
            while chunk := self.call(files.get_chunk, str(remote), file.tell()):
                file.write(chunk)

    def reconnect(self, timeout: float) -> None:
        """Waits until the node answers from a new boot."""
        boot = self.facts["boot_id"]
        deadline = time.monotonic() + timeout
        while self.facts["boot_id"] == boot:
            if time.monotonic() > deadline:
                raise Unreachable(f"{self.name}: not back {timeout:.0f} s after a reboot. Check its console.")
            gevent.sleep(2)
            try:
                self._start_agent(anew=True)
            except Unreachable:
                continue
        self._lock_again()

    def say(self, text: str) -> None:
        console.say(f"    [{self.name}] {text}")

    @property
    def _channel(self) -> Channel:
        assert self._session.channel, "open() comes first"
        return self._session.channel

    def _start_agent(self, anew: bool) -> None:
        try:
            self._session.channel = self._session.connect(self.say, anew)
        except Unreachable as error:
            raise Unreachable(f"{self.name}: {error}") from None
        self._gather_facts()

    def _gather_facts(self) -> None:
        self.facts = self.call(facts.gather, self._channel.ssh_connection)

    def _lock_again(self) -> None:
        if self._session.lock_holder:
            self.call(lock.acquire, self._session.lock_holder)
