"""The wheels of the Hub's client, with bytecode. Without it, compiling is most of each run of the client."""

import importlib.util
import py_compile
import tempfile
import zipfile
from pathlib import Path

from sparkfleet.artifacts import hub_client
from sparkfleet.packages.cache import cache_dir
from sparkfleet_runtime.node.artifacts import hub_process

_obtain = hub_client.obtain


def use_compiled_client(monkeypatch):
    """For a node that has none yet: an earlier test's may be for another machine."""
    monkeypatch.setattr(hub_process, "_in_memory", {})
    monkeypatch.setattr(hub_client, "obtain", lambda *args: list(map(_with_bytecode, _obtain(*args))))


def use_published_client(monkeypatch):
    """The wheels as they are locked, in place of the compiled ones."""
    monkeypatch.setattr(hub_client, "obtain", _obtain)


def _with_bytecode(wheel):
    # A cached wheel's folder is named by its hash.
    folder = cache_dir(f"test-bytecode/{importlib.util.MAGIC_NUMBER.hex()}/{wheel.parent.name}")
    compiled = folder / wheel.name
    if not compiled.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _compile(wheel, Path(scratch)).replace(compiled)
    return compiled


def _compile(wheel, scratch):
    """In a zip, Python looks for bytecode beside the source."""
    draft = scratch / wheel.name
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(draft, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
            if name.endswith(".py"):
                source = old.extract(name, scratch)
                py_compile.compile(source, f"{source}c", name, doraise=True, invalidation_mode=unchecked)
                new.write(f"{source}c", f"{name}c")
    return draft
