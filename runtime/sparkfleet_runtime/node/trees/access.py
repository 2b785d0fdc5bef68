"""Reaching a tree's files: never through a link that leads out, and one writer at a time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError

STATE_FOLDER = ".sparkfleet-patches"
INDEX = "state.json"


class Linked(SparkfleetError):
    """A symbolic link is in the way of a path."""


def locate(root: Path, path: str) -> Path:
    """`root` has its own links resolved."""
    target = root / path
    if root not in Path(os.path.realpath(target)).parents:
        raise Linked(f"{path} leads out of {root} through a symbolic link")
    if target.is_symlink():
        raise Linked(f"{path} is a symbolic link; patch the file that it points to")
    return target


@contextmanager
def locked(root: Path, lock: int) -> Iterator[None]:
    """A second run on the same tree waits for the first."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, lock)
        yield
    finally:
        # Once pyinfra is imported, gevent may put the closing off, and the lock would outlast this block.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
