"""Control groups, which hold and cap a sandbox's processes: stopping one needs no record of process ids."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sparkfleet.sandbox.machine import Word, as_root, sudo
from sparkfleet_runtime.errors import SparkfleetError

ROOT = Path("/sys/fs/cgroup")
_OWN = re.compile(r"sparkfleet-[\w.-]+(/[\w-]+)?")
_KILL = Path(__file__).with_name("kill_members.py")
_STOP_TIMEOUT_S = 60
# cgroup v1 spells "no limit" as a number near 2**63.
_UNLIMITED = 1 << 62


@dataclass(frozen=True)
class Cap:
    memory: int  # in bytes, swap included
    tasks: int


def folders(group: str) -> list[Path]:
    """The group's folder in each hierarchy that we use. Every change to a cgroup takes its path from here."""
    if not _OWN.fullmatch(group):
        raise ValueError(f"{group!r} is no group of a sandbox")
    if _is_v2():
        return [ROOT / group]
    return [
        ROOT / name / group for name in ("unified", "systemd", "memory", "pids") if (ROOT / name).is_dir()
    ]


def require_controllers() -> None:
    if _is_v2():
        enabled = (ROOT / "cgroup.subtree_control").read_text().split()
        remedy = f"Enable it in {ROOT}/cgroup.subtree_control"
    else:
        enabled = [tasks.parent.name for tasks in ROOT.glob("*/tasks")]
        remedy = f"Mount it under {ROOT}"
    for controller in ("memory", "pids"):
        if controller not in enabled:
            raise SparkfleetError(
                f"The sandbox needs the cgroup controller {controller}, to cap its hosts. "
                f"{remedy}, or use a virtual machine."
            )


def create(group: str, cap: Cap) -> None:
    require_controllers()
    sudo("mkdir", "-p", "--mode=755", "--", *folders(group))
    memory = _hierarchy("memory") / group
    limits = {_hierarchy("pids") / group / "pids.max": cap.tasks, memory / _limit_file(): cap.memory}
    # Without these, a group at its cap would fill the machine's swap. A kernel may lack them.
    for name, value in (("memory.swap.max", 0), ("memory.memsw.limit_in_bytes", cap.memory)):
        if (memory / name).exists():
            limits[memory / name] = value
    for path, value in limits.items():
        sudo("tee", "--", path, stdin=str(value), doing="Capping the sandbox")


def raise_memory(group: str, size: int) -> None:
    folder = _hierarchy("memory") / group
    # cgroup v1 refuses a limit above that on memory and swap together, so that one goes first.
    for path in (folder / "memory.memsw.limit_in_bytes", folder / _limit_file()):
        if path.exists():
            sudo("tee", "--", path, stdin=str(size), doing="Raising the sandbox's cap")


def cap_of(group: str) -> Cap | None:
    memory = _limit(_hierarchy("memory") / group / _limit_file())
    tasks = _limit(_hierarchy("pids") / group / "pids.max")
    return Cap(memory, tasks) if memory and tasks else None


def running() -> dict[str, Cap]:
    """The capped groups that have processes, whichever user started them."""
    caps = {}
    for folder in sorted(_hierarchy("memory").glob("sparkfleet-*")):
        cap = cap_of(folder.name)
        if cap and _OWN.fullmatch(folder.name) and processes(folder.name):
            caps[folder.name] = cap
    return caps


def memory_held(group: str) -> int:
    """What the group uses and the machine cannot take back, so not its page cache."""
    names = ("anon", "shmem") if _is_v2() else ("total_rss", "total_shmem")
    try:
        lines = (_hierarchy("memory") / group / "memory.stat").read_text().splitlines()
    except OSError:
        return 0
    sizes = dict(line.split() for line in lines)
    return sum(int(sizes.get(name, 0)) for name in names)


def own_memory_limit() -> int | None:
    """The tightest limit on this process, as a container or a user's slice sets one."""
    wanted = "" if _is_v2() else "memory"
    limits = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == wanted:
            own = Path(path.lstrip("/"))
            limits += [_limit(_hierarchy("memory") / up / _limit_file()) for up in (own, *own.parents)]
    return min(filter(None, limits), default=None)


def processes(group: str) -> set[int]:
    found: set[int] = set()
    for folder in folders(group):
        # A running systemd removes subgroups as we read.
        with suppress(OSError):
            for members in folder.rglob("cgroup.procs"):
                with suppress(OSError):
                    found.update(map(int, members.read_text().split()))
    return found - {0}


def inside(group: str, *argv: Word) -> list[Word]:
    """A command line for root that joins a subgroup before anything else, so that `destroy` ends all of it.

    It fails unless `create` has made the parent, so nothing ever runs without a cap.
    """
    join = """
        while [ "$1" != -- ]; do
            [ -d "$1" ] || mkdir --mode=755 "$1" 2>/dev/null || true
            echo $$ > "$1/cgroup.procs"
            shift
        done
        shift
        exec "$@"
    """
    return ["sh", "-ec", join, "-", *folders(group), "--", *argv]


def destroy(group: str) -> None:
    """Kills the group's processes and removes it. Repeats, since a host may be starting meanwhile."""
    deadline = time.monotonic() + _STOP_TIMEOUT_S
    while present := [folder for folder in folders(group) if folder.exists()]:
        if time.monotonic() > deadline:
            raise SparkfleetError(f"Processes in {present[0]} do not end. Run `sandbox down` again later.")
        if processes(group):
            sudo(sys.executable, "-I", "-S", "-B", _KILL, *present, doing="Ending the sandbox's processes")
            time.sleep(0.05)
        else:
            subprocess.run(as_root("find", *present, "-depth", "-type", "d", "-delete"), capture_output=True)


def _is_v2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def _hierarchy(controller: str) -> Path:
    return ROOT if _is_v2() else ROOT / controller


def _limit_file() -> str:
    return "memory.max" if _is_v2() else "memory.limit_in_bytes"


def _limit(path: Path) -> int | None:
    try:
        text = path.read_text().strip()
    except OSError:
        return None
    return int(text) if text.isdigit() and int(text) < _UNLIMITED else None
