"""What the unit runs."""

import signal

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import records
from sparkfleet_runtime.node.cuda import setup
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.maintenance import firmware, packages, unit
from sparkfleet_runtime.node.maintenance.unit import Order, Result
from sparkfleet_runtime.node.system import apt, before


def main(layout: Layout, arguments: list[str]) -> None:
    # Unlike SIG_IGN, a handler is not handed down to the packages' scripts.
    signal.signal(signal.SIGTERM, lambda *_: None)
    order: Order | None = records.read_or_none(unit.ORDER, unit.FORMAT)
    if arguments == ["finish"]:
        if order:
            _hold_again(order)
        unit.remove()
    elif order and unit.IS_DUE.exists():
        unit.IS_DUE.unlink()
        records.write(unit.RESULT, {"format": unit.FORMAT, **_update(order)})
    else:
        apt.configure_pending(check=False)


def _update(order: Order) -> Result:
    try:
        if order["packages"]["updates"] or packages.unfinished():
            apt.unhold(order["packages"]["lift"])
            packages.install(order["packages"])
    except SparkfleetError as error:
        return Result(error=str(error), firmware_error="")
    try:
        for device in order["firmware"]:
            firmware.install(device)
    except SparkfleetError as error:
        return Result(error="", firmware_error=str(error))
    return Result(error="", firmware_error="")


def _hold_again(order: Order) -> None:
    """Half-installed packages count too. An update may have renamed some, or brought new ones."""
    present = packages.present()
    names = set(order["packages"]["lift"]).intersection(present)
    if order["hold"] or names:
        unheld = set(setup.to_hold(present)) - names - set(apt.held())
        before.note_holds(unheld)
        names |= unheld
    apt.hold(sorted(names))
