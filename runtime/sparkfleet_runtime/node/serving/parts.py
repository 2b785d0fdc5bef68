"""The real machine."""

import secrets
import threading
import time
from collections.abc import Callable

from sparkfleet_runtime.node import disk
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import api, firewall, network, rank, units, user_command


def real_machine(layout: Layout) -> Machine:
    return Machine(
        layout=layout,
        clock=time,
        disk=disk,
        network=network,
        firewall=firewall,
        rank=rank,
        engine=api,
        units=units,
        spawn=_spawn,
        new_token=lambda: secrets.token_hex(8),
        log=print,
        run_command=user_command.run,
    )


def _spawn(function: Callable[[], None]) -> None:
    threading.Thread(target=function, daemon=True).start()
