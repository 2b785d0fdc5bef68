"""A file on a node, as a change with its diff."""

import difflib
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import PurePath

from sparkfleet.release.plan import Change
from sparkfleet.remote import shell
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node import shell as node_shell
from sparkfleet_runtime.node.shell import File

_LARGEST_DIFFED = 64 << 10


def present(
    node: Node, path: str | PurePath, content: str | bytes, *, mode: int | None = None
) -> Iterator[Change]:
    """Yields one change if the file differs, and else none.

    yield from files.present(node, "/etc/motd", "Part of a sparkfleet cluster\\n")
    """
    path = shell.absolute(path)
    wanted = shell.as_bytes(content)
    mode = shell.mode_for(wanted, mode)
    found = node.call(node_shell.read, path)
    write = partial(shell.write, node, path, wanted, mode=mode)
    if found and found["content"] == wanted:
        if mode not in (None, found["mode"]):
            yield Change([node], f"set the mode of {path}: {found['mode']:03o} -> {mode:03o}", write)
        return
    summary = f"write {path}"
    if mode is not None and not (found and found["mode"] == mode):
        summary += f" with mode {mode:03o}"
    old = found["content"] if found else b""
    if _is_private(found, wanted, mode):
        yield Change([node], f"{summary} (private, so no diff)", write)
    elif max(len(old), len(wanted)) > _LARGEST_DIFFED or b"\0" in old + wanted:
        yield Change([node], f"{summary} ({len(old)} -> {len(wanted)} bytes)", write)
    else:
        yield Change([node], summary, write, _diff(path, old, wanted))


def _is_private(found: File | None, wanted: bytes, mode: int | None) -> bool:
    """Masking is not enough, since this run does not know the secret that the file held before."""
    modes = [found["mode"] if found else None, mode]
    if any(given is not None and not given & stat.S_IROTH for given in modes):
        return True
    return shell.holds_secret(wanted.decode(errors="replace"))


def _diff(path: str, old: bytes, new: bytes) -> str:
    before = old.decode(errors="replace").splitlines()
    after = new.decode(errors="replace").splitlines()
    return "\n".join(difflib.unified_diff(before, after, path, path, n=1, lineterm=""))
