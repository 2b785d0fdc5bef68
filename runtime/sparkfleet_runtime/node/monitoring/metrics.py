"""This node's metrics, in Prometheus's text format."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sparkfleet_runtime.node import files, state
from sparkfleet_runtime.node.fabric import addresses, connectx
from sparkfleet_runtime.node.fabric.addresses import Interface
from sparkfleet_runtime.node.fabric.connectx import Port
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import notices, report
from sparkfleet_runtime.node.serving.report import Report
from sparkfleet_runtime.node.state import Deployment, State

PHASES = ("stopped", "switching", "waiting", "starting", "serving", "down")
MEANINGS = {
    "sparkfleet_phase": "1 for the phase that the cluster is in. Only rank 0 has it.",
    "sparkfleet_restarts_total": "Restarts of all ranks after a failure, since rank 0's node booted.",
    "sparkfleet_stopped": "Whether this node has on record that the cluster is not to serve.",
    "sparkfleet_record_serial": "The number of this node's record. It falls behind on a host that has left.",
    "sparkfleet_launch_info": "What this node runs, or ran last.",
    "sparkfleet_rank_running": "Whether this node's rank runs.",
    "sparkfleet_watchdog_up": "Whether this node's watchdog answers. A stopped node does not have it.",
    "sparkfleet_memory_available_bytes": "The memory that is free or can be freed.",
    "sparkfleet_memory_total_bytes": "The memory that Linux sees.",
    "sparkfleet_disk_available_bytes": "The free space under sparkfleet_root.",
    "sparkfleet_link_up": "Whether an interface with a carrier has this address towards the peers.",
    "sparkfleet_link_rdma_up": "Whether the ConnectX port with this address is ready for RoCE v2.",
    "sparkfleet_link_speed_bytes": "The bytes a second that the ConnectX port with this address has agreed.",
}


class Sample(NamedTuple):
    name: str
    value: int
    labels: Mapping[str, str] = {}


def page(machine: Machine, links: Sequence[str]) -> str:
    interfaces = addresses.interfaces()
    return render(
        [
            *serving_samples(machine),
            *memory_samples(files.read("/proc/meminfo") or ""),
            Sample("sparkfleet_disk_available_bytes", machine.disk.free_bytes(machine.layout.root)),
            *link_samples(links, interfaces, connectx.ports(interfaces)),
        ]
    )


def serving_samples(machine: Machine) -> Iterator[Sample]:
    own = report.load(machine.disk)
    yield Sample("sparkfleet_rank_running", bool(own["pid"] and machine.rank.is_running(own["pid"])))
    stored = state.inspect(machine.layout, machine.disk).state
    # A record that is damaged or was never written must not pass for a stop, which would silence the alerts.
    if stored and stored["serial"]:
        yield Sample("sparkfleet_record_serial", stored["serial"])
        yield Sample("sparkfleet_stopped", notices.is_stopped(stored, own))
    if not (stored and (deployment := launch_of(stored, own))):
        return
    rank = _rank(machine, deployment, own)
    labels = {
        "release": deployment["release"],
        "artifact": deployment["artifact"],
        "model": deployment["served_name"],
        "profile": state.profile_of(deployment),
        "rank": "" if rank is None else str(rank),
    }
    yield Sample("sparkfleet_launch_info", 1, labels)
    if rank == 0:
        phase = _phase(stored, own)
        for name in PHASES:
            yield Sample("sparkfleet_phase", name == phase, {"phase": name})
        yield Sample("sparkfleet_restarts_total", own["restarts"])
    if not notices.is_stopped(stored, own):
        yield Sample("sparkfleet_watchdog_up", _watchdog_answers(machine, deployment, rank))


def launch_of(stored: State, own: Report) -> Deployment | None:
    return state.find(stored, own["token"]) or stored["current"] or stored["trial"]


def memory_samples(meminfo: str) -> Iterator[Sample]:
    """A GB10 has one memory for CPU and GPU, of which nvidia-smi knows nothing."""
    for field, name in (("MemAvailable", "available"), ("MemTotal", "total")):
        if found := re.search(rf"^{field}:\s+(\d+) kB", meminfo, re.MULTILINE):
            yield Sample(f"sparkfleet_memory_{name}_bytes", int(found[1]) * 1024)


def link_samples(links: Sequence[str], interfaces: list[Interface], ports: list[Port]) -> Iterator[Sample]:
    """Links go by their addresses, since without a cable a ConnectX leaves the bus, and its names with it."""
    for address in links:
        labels = {"address": address}
        is_up = any(interface["carrier"] and _holds(interface, address) for interface in interfaces)
        yield Sample("sparkfleet_link_up", is_up, labels)
        if port := next((port for port in ports if _holds(port, address)), None):
            yield Sample("sparkfleet_link_rdma_up", port["roce"], labels)
            if port["speed"]:
                yield Sample("sparkfleet_link_speed_bytes", port["speed"] * 10**6 // 8, labels)


def render(samples: Iterable[Sample]) -> str:
    families: dict[str, list[Sample]] = {}
    for sample in samples:
        families.setdefault(sample.name, []).append(sample)
    lines = []
    for name, family in families.items():
        lines.append(f"# HELP {name} {MEANINGS[name]}")
        lines.append(f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}")
        lines += map(_line, family)
    return "\n".join(lines) + "\n"


def _line(sample: Sample) -> str:
    labels = ",".join(f'{name}="{_escaped(text)}"' for name, text in sample.labels.items())
    series = f"{sample.name}{{{labels}}}" if labels else sample.name
    return f"{series} {int(sample.value)}"


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


def _rank(machine: Machine, deployment: Deployment, own: Report) -> int | None:
    """A stopped watchdog has none, and a node whose cable is out may have lost its address."""
    if own["rank"] is not None:
        return own["rank"]
    places = enumerate(deployment["addresses"])
    return next((rank for rank, address in places if machine.network.is_own(address)), None)


def _phase(stored: State, own: Report) -> str:
    if notices.is_stopped(stored, own):
        return "stopped"
    return "switching" if own["switching"] else own["phase"]


def _watchdog_answers(machine: Machine, deployment: Deployment, rank: int | None) -> bool:
    if rank is None:
        return False
    own_address = deployment["addresses"][rank : rank + 1]
    return any(machine.network.ask(own_address, deployment["watch_port"], "/report"))


def _holds(interface: Interface, address: str) -> bool:
    return address in map(addresses.bare, interface["addresses"])
