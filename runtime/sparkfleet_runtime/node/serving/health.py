"""A short look at whether the engine works. /health cannot say: it stays 200 with a rank dead."""

from typing import Literal, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import drain
from sparkfleet_runtime.node.serving.client import NoAnswer
from sparkfleet_runtime.node.serving.decide import Doing
from sparkfleet_runtime.node.state import Launch

_CACHE_FRESH_SECONDS = 10
_FIRST_TRY_SECONDS = 2
_LOOK_SECONDS = 4  # longer than one step of a long prefill


class Sign(TypedDict):
    kind: Literal["answers", "busy", "draining", "silent", "refuses"]
    error: str


def probe(machine: Machine, launch: Launch) -> Sign:
    """Under load a request may queue for long, but then the engine's counters move."""
    sign = _complete(machine, launch, _FIRST_TRY_SECONDS)
    if sign["kind"] != "silent":
        return sign
    try:
        before = machine.engine.progress_marks(machine.layout, launch, _LOOK_SECONDS)
        sign = _complete(machine, launch, _LOOK_SECONDS)
        if sign["kind"] != "silent":
            return sign
        after = machine.engine.progress_marks(machine.layout, launch, _LOOK_SECONDS)
    except SparkfleetError as error:
        return Sign(kind="silent", error=str(error))
    return sign if before == after else Sign(kind="busy", error="")


def doing(machine: Machine) -> Doing:
    activity = machine.rank.activity()
    compiling = activity["compiler"] or _has_fresh_cache(machine)
    return Doing(halted=activity["halted"], cpu_ticks=activity["cpu_ticks"], compiling=compiling)


def _complete(machine: Machine, launch: Launch, timeout: float) -> Sign:
    try:
        machine.engine.complete(machine.layout, launch, timeout)
    except NoAnswer as error:
        return Sign(kind="silent", error=str(error))
    except SparkfleetError as error:
        return Sign(kind="draining" if drain.is_draining(machine) else "refuses", error=str(error))
    return Sign(kind="answers", error="")


def _has_fresh_cache(machine: Machine) -> bool:
    """A compiler inside the engine, as Triton's is, shows only so. A date in the future proves nothing."""
    times = machine.rank.cache_times(machine.layout)
    now = machine.clock.time()
    return any(0 <= now - written < _CACHE_FRESH_SECONDS for written in times)
