"""A host's updates, as the plan names them."""

from collections.abc import Iterable, Iterator, Sequence

from sparkfleet import console
from sparkfleet.maintenance.host import Host
from sparkfleet.release.steps import names
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node.cuda import setup
from sparkfleet_runtime.node.maintenance.packages import Update
from sparkfleet_runtime.wording import some

_MOST_PACKAGES = 10


def count_packages(number: int) -> str:
    return "1 package" if number == 1 else f"{number} packages"


def together(things: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(things[:-1]), *things[-1:]]))


def summary(host: Host) -> str:
    parts = []
    if unfinished := host.offer["unfinished"]:
        parts.append(f"finish the interrupted install of {some(list(unfinished), 3)}")
    subjects = [count_packages(len(host.updates))] if host.updates else []
    if host.devices:
        subjects.append("the firmware")
    if subjects:
        parts.append(f"update {together(subjects)}")
    return ", ".join(parts) or "set the holds that an interrupted update has lifted"


def listing(host: Host) -> str:
    """Every removal is named, and with -v every package."""
    lines = list(headlines(host))
    removals = [update for update in host.updates if not update["new"]]
    others = [update for update in host.updates if update["new"]]
    shown = others if console.is_verbose() else others[:_MOST_PACKAGES]
    lines += map(_line, [*removals, *shown])
    if left := len(others) - len(shown):
        lines.append(f"and {left} more, which -v lists")
    found = host.now.host
    if host.holds_driver and set(setup.to_hold(found["packages"])) - set(found["held"]):
        lines.append("the driver's and the kernel's packages are then held at their versions")
    return "".join(f"      {line}\n" for line in lines)


def headlines(host: Host) -> Iterator[str]:
    now = host.now
    if host.next_boot["kernel"] in host.new_kernels:
        yield f"kernel {now.host['kernel']} -> {host.next_boot['kernel']}"
    if host.driver != now.installed_driver:
        old = now.installed_driver or now.host["module"] or "none"
        yield f"driver {old} -> {host.driver}"
    for device in host.devices:
        yield f"firmware of {device['name']} {device['old']} -> {device['new']}"


def for_history(hosts: Iterable[Host]) -> list[str]:
    lines: list[str] = []
    updated: set[str] = set()
    for host in hosts:
        lines += headlines(host)
        updated.update(update["name"] for update in host.updates)
    if updated:
        lines.append(f"{count_packages(len(updated))} updated")
    return list(dict.fromkeys(lines))


def reboot_wanted(nodes: Iterable[Node]) -> str:
    remedy = "deploys/maintain.py makes it with --data sparkfleet_reboot=true."
    return f"Some updates on {names(nodes)} take effect only with a reboot. {remedy}"


def _line(update: Update) -> str:
    if not update["new"]:
        return f"{update['name']} {update['old']} is removed"
    if not update["old"]:
        return f"{update['name']} {update['new']} is new"
    return f"{update['name']} {update['old']} -> {update['new']}"


def omissions(host: Host) -> Iterator[str]:
    """What is on offer and is not taken, other than kernel and driver."""
    if held := host.forecast["held_back"]:
        yield f"your holds keep back {some(held)}."
    if unwanted := host.offer["whole"]["unwanted"]:
        yield f"{some(unwanted, 3)} would displace the stack's kernel or toolkit, and is left out."
    for device in host.firmware_offer["devices"]:
        if device not in host.devices:
            found = f"the firmware {device['new']} of {device['name']} needs the host switched off and on"
            yield f"{found}. Run `sudo fwupdmgr update` there when you are beside it."
