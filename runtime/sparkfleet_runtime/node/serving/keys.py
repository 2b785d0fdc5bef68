"""The API's keys on a node. The guard reads both files for each request."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import TypedDict

from sparkfleet_runtime.node import disk as real_disk
from sparkfleet_runtime.node import files, masking
from sparkfleet_runtime.node.files import Disk
from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.machine import Machine
from sparkfleet_runtime.node.serving import api

UNNAMED = ""  # stands for sparkfleet_api_key among the names
_GUARD = "venv/lib/*/site-packages/sparkfleet_runtime/plugin/guard.py"


class Held(TypedDict):
    """What a node tells of its keys, which is never their values."""

    digests: dict[str, str]  # by name
    once_named: dict[str, str]  # the name of each key that has ever had one, by its digest


class _List(TypedDict):
    format: int
    keys: dict[str, str]  # by name
    once_named: dict[str, str]
    withdrawn: dict[str, int]  # the length of each by its digest, which is enough to find it in a log


def digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def main_key(layout: Layout, disk: Disk) -> str | None:
    try:
        return disk.read(api.key_file(layout)).decode(errors="replace")
    except OSError:
        return None


def accepted(layout: Layout, disk: Disk = real_disk) -> dict[str, str]:
    """Every key that the guard takes, by name."""
    found = _read_list(layout, disk)["keys"]
    main = main_key(layout, disk)
    if main is not None and main not in found.values():
        found[UNNAMED] = main
    return found


def held(machine: Machine) -> Held:
    found = accepted(machine.layout, machine.disk)
    return Held(
        digests={name: digest(key) for name, key in found.items()},
        once_named=_read_list(machine.layout, machine.disk)["once_named"],
    )


def install(machine: Machine, keys: dict[str, str], main: str | None) -> None:
    """Leaves these keys and no others. `main` names the one for the main file, if there are any.

    A key that stays is valid after each step.
    """
    layout, disk = machine.layout, machine.disk
    old = _read_list(layout, disk)
    named = {name: key for name, key in keys.items() if name != UNNAMED}
    once_named = old["once_named"] | {digest(key): name for name, key in named.items()}
    leaving = [key for key in accepted(layout, disk).values() if key not in keys.values()]
    gone = old["withdrawn"] | {digest(key): len(key) for key in leaving}

    def write_list(listed: dict[str, str]) -> None:
        if once_named or gone:
            content = _List(format=1, keys=listed, once_named=once_named, withdrawn=gone)
            files.write(api.key_list_file(layout), json.dumps(content), 0o640, USER, disk)
        else:
            disk.remove(api.key_list_file(layout))

    # The list has all of them while the main file changes, since a key may move from one to the other.
    write_list(keys)
    if main is None:
        disk.remove(api.key_file(layout))
    else:
        files.write(api.key_file(layout), keys[main], 0o640, USER, disk)
    if named != keys:
        write_list(named)


def withdrawn(layout: Layout) -> dict[str, int]:
    return _read_list(layout, real_disk)["withdrawn"]


def without_withdrawn(text: str, lengths: Mapping[str, int]) -> str:
    """The journal outlives a key, which another cluster may still take. `lengths` is from `withdrawn`."""
    found = []
    for length in set(lengths.values()):
        standing_alone = rf"(?<![^\W_])(?=(.{{{length}}})(?![^\W_]))"
        found += [piece for piece in re.findall(standing_alone, text) if digest(piece) in lengths]
    return masking.without(text, found)


def takes_several(layout: Layout, release: str) -> bool:
    """Whether the guard of that release reads the list. One that is not built yet will."""
    guards = layout.release(release).glob(_GUARD)
    return all(api.KEY_LIST_VARIABLE in (files.read(guard) or "") for guard in guards)


def _read_list(layout: Layout, disk: Disk) -> _List:
    """A damaged one counts as empty, as it does for the guard, so that the next deploy writes it anew."""
    try:
        found = json.loads(disk.read(api.key_list_file(layout)))
        return _List(
            format=1,
            keys=dict(found["keys"]),
            once_named=dict(found["once_named"]),
            withdrawn=dict(found.get("withdrawn", {})),
        )
    except (OSError, ValueError, LookupError, TypeError):
        return _List(format=1, keys={}, once_named={}, withdrawn={})
