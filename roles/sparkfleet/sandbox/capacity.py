"""Whether this machine has room for one more sandbox, if all of them were to reach their caps."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sparkfleet.sandbox import cgroups, machine
from sparkfleet.sandbox.cgroups import Cap
from sparkfleet_runtime.errors import InputError, SparkfleetError

GIB = 1 << 30
TASKS = 8192
VARIABLE = "SPARKFLEET_SANDBOX_MEMORY"
# Left to the machine and to the controller's commands.
_SPARE_MEMORY = GIB
_SPARE_TASKS = 4096


@dataclass(frozen=True)
class Memory:
    """A sandbox's cap is as much of `most` as is free, and it does not start with less than `least`."""

    least: int
    most: int


def for_serving(hosts: int) -> Memory:
    """A rank of vLLM on each host, and rank 0's server. An upgrade checks a second release beside them."""
    least = GIB + hosts * 3 * GIB // 2
    # A model's weights take the same room on fewer hosts.
    return Memory(least=least, most=max(2 * least, 14 * GIB))


def wanted(hosts: int) -> Memory:
    text = os.environ.get(VARIABLE, "").strip()
    if not text:
        return for_serving(hosts)
    number = re.fullmatch(r"([1-9][0-9]{0,5}) ?(G|GiB)?", text, re.IGNORECASE)
    if not number:
        raise InputError(f"{VARIABLE} is {text!r:.40}. Give a whole number of GiB, such as 10.")
    size = int(number[1]) * GIB
    return Memory(size, size)


@contextmanager
def admitted(group: str, memory: Memory) -> Iterator[None]:
    """Caps the group, or refuses. Start its processes within: only then do other sandboxes count it."""
    # All users can lock this one folder, so two sandboxes never take the same room.
    with machine.locked(cgroups.ROOT):
        if not cgroups.processes(group):
            cgroups.destroy(group)
        if not cgroups.cap_of(group):
            cgroups.create(group, fit(memory, cgroups.running()))
        yield


def grow(group: str, memory: Memory) -> None:
    """Raises a running group's cap for more hosts, or refuses."""
    with machine.locked(cgroups.ROOT):
        if cgroups.processes(group):
            cgroups.raise_memory(group, refit(group, memory).memory)


def refit(group: str, memory: Memory) -> Cap:
    """The cap that the group would get now. One that runs never gets less than it has."""
    others = cgroups.running()
    present = others.pop(group, None)
    if not present:
        return fit(memory, others)
    held = cgroups.memory_held(group)
    if present.memory < memory.least:
        return fit(memory, others, held)
    offered = min(_free_memory(others, held), memory.most)
    return Cap(max(present.memory, offered), present.tasks)


def fit(memory: Memory, others: Mapping[str, Cap], held: int = 0) -> Cap:
    """`held` is what the sandbox uses already."""
    free = _free_memory(others, held)
    if free < memory.least:
        raise SparkfleetError(
            f"The sandbox needs {memory.least / GIB:g} GiB of memory, and this machine can spare "
            f"{max(free, 0) / GIB:.1f}. {_holders(others)}Free some, or set {VARIABLE} to fewer GiB."
        )
    if _task_limit() - _SPARE_TASKS - sum(cap.tasks for cap in others.values()) < TASKS:
        raise SparkfleetError(
            f"The sandbox needs room for {TASKS} tasks, and this machine allows {_task_limit()} in all. "
            f"{_holders(others)}The limits are kernel.pid_max and kernel.threads-max."
        )
    return Cap(min(free, memory.most), TASKS)


def _free_memory(others: Mapping[str, Cap], held: int) -> int:
    # What the others hold is missing from the available memory already. The rest of their caps is promised.
    promised = sum(cap.memory - cgroups.memory_held(group) for group, cap in others.items())
    free = _available_memory() + held - promised
    # The hosts leave our cgroup for their own, which must be no way round its limit.
    if limit := cgroups.own_memory_limit():
        free = min(free, limit - sum(cap.memory for cap in others.values()))
    return free - _SPARE_MEMORY


def _available_memory() -> int:
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return int(sizes["MemAvailable:"]) * 1024


def _task_limit() -> int:
    return min(int(Path("/proc/sys/kernel", name).read_text()) for name in ("pid_max", "threads-max"))


def _holders(others: Mapping[str, Cap]) -> str:
    sentences = []
    for group, cap in others.items():
        size = f"{cap.memory / GIB:.1f} GiB"
        if sandbox := re.fullmatch(r"sparkfleet-([\w-]+)-\w+", group):
            stop = f"SPARKFLEET_SANDBOX={sandbox[1]} sparkfleet sandbox down"
            sentences.append(f"The sandbox {sandbox[1]} has {size}: stop it with `{stop}`. ")
        else:
            sentences.append(f"An image that is being built has {size}. ")
    return "".join(sentences)
