"""Answers the controller's calls over one SSH channel, each in a thread, until the channel closes."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import lock, process, wire
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.machine import Machine, takes_machine
from sparkfleet_runtime.node.removal import lock_file
from sparkfleet_runtime.node.serving.parts import real_machine


class _Agent:
    def __init__(self) -> None:
        # Stray prints, ours or a child's, must not land among the messages.
        self.out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self.sending = threading.Lock()

    def send(self, **message: object) -> None:
        line = wire.encode(message)
        with self.sending, suppress(OSError):
            self.out.write(line)
            self.out.flush()

    def beat(self) -> NoReturn:
        while True:
            time.sleep(wire.BEAT_SECONDS)
            self.send()

    def answer(self, call: dict[str, Any]) -> None:
        try:
            function = getattr(import_module(call["module"]), call["function"])
            result = function(
                _first_argument(function, Layout(Path(call["root"]))), *call["args"], **call["kwargs"]
            )
            self.send(id=call["id"], result=result)
        except (SparkfleetError, OSError) as error:
            self.send(id=call["id"], error=str(error))
        except Exception:
            self.send(
                id=call["id"], error=f"a bug in sparkfleet; please report it.\n{traceback.format_exc()}"
            )


def _first_argument(function: Callable[..., object], layout: Layout) -> Layout | Machine:
    return real_machine(layout) if takes_machine(function) else layout


def serve() -> NoReturn:
    os.umask(0o022)
    os.environ.update(process.LOCALE)
    with suppress(PermissionError):  # a session leader has its own group already
        os.setpgid(0, 0)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: _leave())
    agent = _Agent()
    process.listeners.append(lambda text: agent.send(progress=text))
    threading.Thread(target=agent.beat, daemon=True).start()
    for line in sys.stdin.buffer:
        lock.renew()
        if line.endswith(b"\n") and (call := wire.decode(line)):
            threading.Thread(target=agent.answer, args=(call,), daemon=True).start()
    _leave()


def _leave() -> NoReturn:
    """With our children: the lock ends here, and no build or copy may go on without it."""
    lock_file.drop_if_alone()
    os.killpg(0, signal.SIGKILL)
    os._exit(0)
