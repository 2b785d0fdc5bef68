"""A file on a node, as a change with its diff."""

import stat
from collections.abc import Iterator
from functools import partial
from pathlib import PurePath

from sparkfleet.release.diffs import text_diff
from sparkfleet.release.plan import Change
from sparkfleet.remote import shell
from sparkfleet.remote.node import Node
from sparkfleet_runtime.node import shell as node_shell

_LARGEST_DIFFED = 64 << 10


def present(
    node: Node, path: str | PurePath, content: str | bytes, *, mode: int | None = None
) -> Iterator[Change]:
    """Yields one change if the file differs, and else none.

    yield from files.present(node, "/etc/motd", "Part of a sparkfleet cluster\\n")
    """
    path = shell.absolute(path)
    wanted = shell.as_bytes(content)
    shell.check_mode(mode)
    found = node.call(node_shell.read, path)
    old = found["content"] if found else b""
    old_mode = found["mode"] if found else None
    is_secret = shell.holds_secret(wanted.decode(errors="replace"))
    if mode is None:
        mode = node_shell.default_mode(old_mode, is_secret)
    if found and old == wanted and old_mode == mode:
        return

    write = partial(shell.write, node, path, wanted, mode=mode)
    summary = f"write {path}"
    if old_mode not in (None, mode):
        summary += f", mode {old_mode:03o} -> {mode:03o}"
    # Masking is not enough, since this run does not know a secret that the file held before.
    if is_secret or _is_private(mode) or _is_private(old_mode):
        yield Change([node], f"{summary} (private, so no diff)", write)
    elif max(len(old), len(wanted)) > _LARGEST_DIFFED or b"\0" in old + wanted:
        yield Change([node], f"{summary} ({len(old)} -> {len(wanted)} bytes)", write)
    else:
        diff = text_diff(path, old.decode(errors="replace"), wanted.decode(errors="replace"))
        yield Change([node], summary, write, diff)


def _is_private(mode: int | None) -> bool:
    return mode is not None and not mode & stat.S_IROTH
