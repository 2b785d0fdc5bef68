"""The unit `sparkfleet-check`: runs one check, writes its outcome, and waits to be stopped."""

import json
import os
import signal
import threading
import time
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import disk
from sparkfleet_runtime.node.builds.stamps import ALL_REDUCE, BACKEND, ENGINE, FLAGS, Outcome
from sparkfleet_runtime.node.checks import engine, probes
from sparkfleet_runtime.node.checks.order import ORDER, OUTCOME, Order
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import report
from sparkfleet_runtime.node.system import facts

_CHECKS = {
    FLAGS: probes.flags,
    BACKEND: probes.backend,
    ALL_REDUCE: probes.all_reduce,
    ENGINE: engine.generate,
}
_concluded = threading.Lock()


def main(layout: Layout, arguments: list[str]) -> None:
    order: Order = json.loads(ORDER.read_text())
    os.chdir(layout.cache)
    threading.Thread(target=_check, args=(layout, order), daemon=True).start()
    while Path(f"/proc/{order['agent']}").exists():
        if reason := _reason_to_give_way(order):
            _conclude(Outcome(state="postponed", text=reason, backend=None))
            os.killpg(0, signal.SIGKILL)
        time.sleep(0.2)


def _reason_to_give_way(order: Order) -> str | None:
    if facts.meminfo()["MemAvailable"] < order["reserve"]:
        return "memory ran short beside the serving model"
    if order["hold"] and report.load(disk)["token"] != order["hold"]:
        return "the launch before is starting again"
    return None


def _check(layout: Layout, order: Order) -> None:
    try:
        _conclude(_CHECKS[order["check"]](layout, order))
    except (SparkfleetError, OSError) as error:
        _conclude(Outcome(state="failed", text=str(error), backend=None))
    finally:
        _conclude(Outcome(state="failed", text="a bug in sparkfleet; please report it", backend=None))


def _conclude(outcome: Outcome) -> None:
    """The first outcome stands."""
    if _concluded.acquire(blocking=False):
        OUTCOME.write_text(json.dumps(outcome))
