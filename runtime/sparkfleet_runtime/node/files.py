"""Small file operations that survive a kill or a power cut."""

import os
import shutil
import tempfile
from pathlib import Path

from sparkfleet_runtime.node.layout import Layout

CHUNK = 1 << 21


def write(path: Path, data: bytes | str, mode: int = 0o644, group: str | None = None) -> None:
    """Readers see the old content or the new, and never a wider mode than `mode`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        if group:
            shutil.chown(draft, group=group)
        os.chmod(draft, mode)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read(path: Path | str) -> str | None:
    """None where there is nothing to read, which for /sys and /proc is an observation."""
    try:
        return Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return None


def put_chunk(layout: Layout, path: str, offset: int, data: bytes) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(data)


def get_chunk(layout: Layout, path: str, offset: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(CHUNK)
