"""Keeps the firmware's watchdog from resetting a host in the middle of a deploy, or ever after."""

from collections.abc import Iterator

from sparkfleet.release.plan import Change, Item, Problem
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.system import sbsa


def plan(node: Node) -> Iterator[Item]:
    watchdog = node.call(sbsa.survey)
    if watchdog is None:
        return
    is_skipped = "sbsa-watchdog" in node.settings.skip_checks
    harm = "the firmware's watchdog has no driver, and so resets a GB10 every 20 minutes"

    if watchdog["error"]:
        remedy = f"Install this kernel's modules, which hold {sbsa.MODULE}, or boot a kernel that has it."
        yield Problem(node, "sbsa-watchdog", f"{harm}. modprobe says: {watchdog['error']}. {remedy}")
    elif is_skipped:
        if not watchdog["has_driver"]:
            yield Problem(node, "sbsa-watchdog", f"{harm}.")
    elif not watchdog["has_driver"]:
        yield Change([node], f"load {sbsa.MODULE} now and at every boot: {harm}", node.action(sbsa.load))
    elif not watchdog["loads_at_boot"]:
        summary = f"load {sbsa.MODULE}, the driver of the firmware's watchdog, at every boot"
        yield Change([node], summary, node.action(sbsa.load))
